"""Llama: with Mistral and Qwen2, which differ from it in details."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from burnjax import nn
from burnjax.core import Config
from burnjax.core.config import FractionBelowOne
from burnjax.models.decoder import BaseDecoderConfig, Decoder
from burnjax.models.family import (
    Family,
    Fields,
    classifier_dropout,
    register_family,
    token_fields,
    written_token_fields,
)
from burnjax.models.gguf.architectures import LlamaArchitecture, QwenArchitecture
from burnjax.models.heads import ACTIVATIONS, ActivationName
from burnjax.models.layers import SMALL_NORMAL
from burnjax.models.rope_json import read_rope, written_rope
from burnjax.nn._internal import check_divides


class Llama(Decoder):
    """A Llama, Mistral or Qwen2: a `Decoder` with RoPE, grouped-query attention and gated MLPs.

    >>> llama = models.LlamaConfig(8, d_model=4, d_ff=8, n_heads=2, n_layers=1).init(key)
    >>> llama.generate([[1, 2]], 3, temperature=0).shape
    (1, 5)
    """

    config: "LlamaConfig"


class LlamaConfig(BaseDecoderConfig):
    """A Llama-like decoder. The default sizes are those of SmolLM2-135M, but for `n_heads_kv`.

    Attributes:
        model_type: What `save_pretrained` calls the model.
        max_positions: The context length that it was trained for. Longer inputs are not refused.
        d_model: The size of the embeddings and of the hidden states.
        d_ff: The hidden size of each MLP.
        n_heads: The number of query heads.
        n_heads_kv: The number of key and value heads. By default, `n_heads`.
        d_head: The size of each head. By default, `d_model // n_heads`.
        n_layers: The number of Transformer layers.
        activation: That of the MLP's gate, by its name in transformers.
        epsilon: That of the RMS norms.
        rope_theta: The base of RoPE's wavelengths.
        rope_scaling: For a longer context.
        sliding_window: How many tokens a query sees, itself included. By default, all.
        full_attention_layers: The numbers of the layers that have no window.
        qkv_bias: Whether the query, key and value projections have a bias.
        output_bias: Whether attention's output projection has one.
        mlp_bias: Whether the MLP's layers have one.
        attention_dropout: The dropout probability on the attention weights.
        bos_token: The token that begins a text.
    """

    model_class: ClassVar[type[Decoder]] = Llama

    model_type: Literal["llama", "mistral", "qwen2"] = "llama"
    max_positions: PositiveInt = 2048
    d_model: PositiveInt = 576
    d_ff: PositiveInt = 1536
    n_heads: PositiveInt = 9
    n_heads_kv: PositiveInt | None = None
    d_head: PositiveInt | None = None
    n_layers: PositiveInt = 30
    activation: ActivationName = "silu"
    epsilon: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: nn.RopeScaling | None = None
    sliding_window: PositiveInt | None = None
    full_attention_layers: tuple[NonNegativeInt, ...] = ()
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: FractionBelowOne = 0.0
    bos_token: int | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_divides("n_heads_kv", self.n_heads_kv or 1, "n_heads", self.n_heads)
        if (turned := self._d_rotary) % 2 or not turned:
            part = "" if turned == self._d_head else f", of which it would turn {turned}"
            raise ValueError(
                f"a head has {self._d_head} features{part}, but RoPE needs an even number."
            )
        if self.rope_scaling is not None:
            self.rope_scaling._check_factors(turned)
        return self

    @property
    def _d_head(self) -> int:
        return self.d_head or self.d_model // self.n_heads

    @property
    def _d_rotary(self) -> int:
        """A family whose RoPE is partial declares the option `partial_rotary_factor`."""
        return int(self._d_head * getattr(self, "partial_rotary_factor", 1))

    @property
    def _rope(self) -> nn.RopeConfig:
        d_rotary = None if self._d_rotary == self._d_head else self._d_rotary
        return nn.RopeConfig(
            self._d_head, theta=self.rope_theta, scaling=self.rope_scaling, d_rotary=d_rotary
        )

    def _is_full(self, number: int) -> bool:
        return number in self.full_attention_layers

    def _block_configs(self) -> Sequence[nn.TransformerBlockConfig]:
        return [self.block_config(number) for number in range(self.n_layers)]

    def block_config(self, number: int) -> nn.TransformerBlockConfig:
        """Return the config of that layer. A family that differs from Llama overrides this."""
        attention = nn.AttentionConfig(
            self.d_model,
            self.n_heads,
            n_heads_kv=self.n_heads_kv,
            d_head=self._d_head,
            is_causal=True,
            window=None if self._is_full(number) else self.sliding_window,
            rope=self._rope,
            dropout=self.attention_dropout,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
            initializer=SMALL_NORMAL,
        )
        mlp = nn.GatedMlpConfig(
            self.d_model,
            self.d_ff,
            bias=self.mlp_bias,
            initializer=SMALL_NORMAL,
            activation=ACTIVATIONS[self.activation],
        )
        norm = nn.RmsNormConfig(self.d_model, epsilon=self.epsilon)
        return nn.TransformerBlockConfig(attention, mlp, norm)


class _LlamaLike(Family):
    config_class: ClassVar[type[Config]] = LlamaConfig
    prefix = "model."
    fields: ClassVar[Mapping[str, str]] = {
        "vocab_size": "vocab_size",
        "max_position_embeddings": "max_positions",
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "n_heads",
        "num_key_value_heads": "n_heads_kv",
        "head_dim": "d_head",
        "num_hidden_layers": "n_layers",
        "hidden_act": "activation",
        "rms_norm_eps": "epsilon",
        "tie_word_embeddings": "tie_embeddings",
        "attention_dropout": "attention_dropout",
        "bos_token_id": "bos_token",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 2048,
        "num_key_value_heads": None,
        "head_dim": None,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "attention_dropout": 0.0,
        "bos_token_id": None,
    }
    fixed = {"partial_rotary_factor": 1, "is_causal": True, "token_classification_bias": True}
    weights = {
        "embedding": "embed_tokens",
        "blocks.{}.attention_norm": "layers.{}.input_layernorm",
        "blocks.{}.attention.query": "layers.{}.self_attn.q_proj",
        "blocks.{}.attention.key": "layers.{}.self_attn.k_proj",
        "blocks.{}.attention.value": "layers.{}.self_attn.v_proj",
        "blocks.{}.attention.output": "layers.{}.self_attn.o_proj",
        "blocks.{}.mlp_norm": "layers.{}.post_attention_layernorm",
        "blocks.{}.mlp.gate": "layers.{}.mlp.gate_proj",
        "blocks.{}.mlp.up": "layers.{}.mlp.up_proj",
        "blocks.{}.mlp.down": "layers.{}.mlp.down_proj",
        "norm": "norm",
    }
    head_weights = {
        "causal_lm": {"head": "lm_head"},
        "sequence_classification": {"head": "score"},
        "token_classification": {"head": "score"},
    }
    ignored: ClassVar[Sequence[str]] = (
        "*rotary_emb.inv_freq",
        "lm_head.*",
        "score.*",
        "qa_outputs.*",
    )
    _buffers = ("*rotary_emb.inv_freq",)
    _aliases = {"rope_parameters": "rope_scaling"}
    scratch_options = {"d_model": 128, "d_ff": 352, "n_heads": 4, "n_layers": 4}
    batch_size = 8

    @staticmethod
    def architectures_of(name: str) -> dict[str, str]:
        """Return the `architectures` of a family whose class names start with `name`."""
        return {
            f"{name}ForCausalLM": "causal_lm",
            f"{name}Model": "none",
            f"{name}ForSequenceClassification": "sequence_classification",
            f"{name}ForTokenClassification": "token_classification",
        }

    def read_config(self, fields: Fields, head: str) -> Fields:
        dropout = {"classifier_dropout": classifier_dropout(fields)}
        rope = read_rope(fields, may_be_partial="partial_rotary_factor" in self.fields)
        return super().read_config(fields, head) | rope | token_fields(fields) | dropout

    def write_config(self, config: Any) -> Fields:
        more = {
            "num_key_value_heads": config.n_heads_kv or config.n_heads,
            "head_dim": config._d_head,
            "classifier_dropout": config.classifier_dropout,
        }
        return (
            super().write_config(config)
            | written_rope(config.rope_theta, config.rope_scaling)
            | written_token_fields(config)
            | more
        )


@register_family
class LlamaFamily(_LlamaLike):
    """Llama, Mistral or Qwen2: a language model, or for data with targets a classifier."""

    model_type, architectures = "llama", _LlamaLike.architectures_of("Llama")
    fields = {**_LlamaLike.fields, "attention_bias": "qkv_bias", "mlp_bias": "mlp_bias"}
    defaults = {**_LlamaLike.defaults, "attention_bias": False, "mlp_bias": False}
    _gguf = LlamaArchitecture("llama")

    def read_config(self, fields: Fields, head: str) -> Fields:
        return super().read_config(fields, head) | {"output_bias": fields["attention_bias"]}


@register_family
class MistralFamily(_LlamaLike):
    model_type, kind, architectures = "mistral", "llama", _LlamaLike.architectures_of("Mistral")
    fields = {**_LlamaLike.fields, "sliding_window": "sliding_window"}
    defaults = {
        **_LlamaLike.defaults,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    fixed = {**_LlamaLike.fixed, "layer_types": None}
    _gguf = LlamaArchitecture("llama")


@register_family
class Qwen2Family(_LlamaLike):
    model_type, kind, architectures = "qwen2", "llama", _LlamaLike.architectures_of("Qwen2")
    _gguf = QwenArchitecture("qwen2", has_own_head_size=False)
    defaults = {
        **_LlamaLike.defaults,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "max_window_layers": 28,
        "layer_types": None,
    }

    def read_config(self, fields: Fields, head: str) -> Fields:
        options = super().read_config(fields, head) | {"qkv_bias": True}
        if not fields["use_sliding_window"]:
            return options
        full = list(range(min(fields["max_window_layers"], options["n_layers"])))
        if fields["layer_types"]:
            full = [at for at, x in enumerate(fields["layer_types"]) if x != "sliding_attention"]
        return options | {"sliding_window": fields["sliding_window"], "full_attention_layers": full}

    def write_config(self, config: Any) -> Fields:
        window, full = config.sliding_window, config.full_attention_layers
        kinds = [
            "sliding" if window and at not in full else "full" for at in range(config.n_layers)
        ]
        return super().write_config(config) | {
            "use_sliding_window": window is not None,
            "sliding_window": window,
            "layer_types": [f"{kind}_attention" for kind in kinds],
        }
