"""Qwen3.5: most layers are Gated DeltaNet, and the others have gated attention."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from burnjax import nn
from burnjax.models.decoder import Decoder, check_rope_beside_linear_attention
from burnjax.models.families.hybrid import HybridConfig, HybridFamily
from burnjax.models.family import register_family
from burnjax.models.layers import SMALL_NORMAL
from burnjax.models.vision_tower import BesideVisionTower
from burnjax.nn._internal import check_divides


class Qwen35(Decoder):
    """Qwen3.5's text model: a `Decoder` in which three layers of four have linear attention.

    >>> sizes = {"d_model": 8, "d_ff": 8, "n_heads": 1, "n_layers": 2, "linear_n_heads": 2}
    >>> models.Qwen35Config(8, **sizes).init(key).generate([[1, 2]], 3, temperature=0).shape
    (1, 5)
    """

    config: "Qwen35Config"


class Qwen35Config(HybridConfig):
    """A dense Qwen3.5. The layers that have no full attention are `nn.GatedDeltaNet`s.

    Attributes:
        partial_rotary_factor: The share of each attention head that RoPE rotates.
        linear_n_heads: The number of value heads in linear attention.
        linear_n_heads_qk: The number of its query and key heads. By default, `linear_n_heads`.
        linear_d_key: The size of each of those. By default, `d_model / linear_n_heads`.
        linear_d_value: The size of each value head. By default, `linear_d_key`.
        linear_kernel_size: How many steps its convolution sees.
    """

    model_class: ClassVar[type[Decoder]] = Qwen35

    model_type: Literal["qwen3_5_text"] = "qwen3_5_text"  # type: ignore[assignment]
    activation: Literal["silu", "swish"] = "silu"  # The convolution has it too.
    rope_theta: PositiveFloat = 1e7
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 0.25
    linear_n_heads: PositiveInt = 4
    linear_n_heads_qk: PositiveInt | None = None
    linear_d_key: PositiveInt | None = None
    linear_d_value: PositiveInt | None = None
    linear_kernel_size: PositiveInt = 4

    @property
    def _linear(self) -> nn.GatedDeltaNetConfig:
        own = {k.removeprefix("linear_"): x for k, x in self if k.startswith("linear_")}
        return nn.GatedDeltaNetConfig(
            self.d_model, epsilon=self.epsilon, initializer=SMALL_NORMAL, **own
        )

    @model_validator(mode="after")
    def _check_linear(self) -> Self:
        heads = self.linear_n_heads
        check_divides("linear_n_heads_qk", self.linear_n_heads_qk or 1, "linear_n_heads", heads)
        if self.linear_d_key is None:
            check_divides("linear_n_heads", heads, "d_model", self.d_model)
        if self.rope_scaling is not None:
            check_rope_beside_linear_attention(self._block_configs())
        return self

    def block_config(self, number: int) -> nn.TransformerBlockConfig:
        """Return the config of that layer."""
        block = super().block_config(number)
        gated = block.attention.replace(output_gate=True)
        return block.replace(attention=gated if self._is_full(number) else self._linear)


@register_family
class Qwen35Family(HybridFamily):
    """Qwen3.5: a language model, or for data with targets a classifier."""

    model_type, kind, config_class = "qwen3_5_text", "qwen3_5", Qwen35Config
    architectures = HybridFamily.text_architectures_of("Qwen3_5")
    fields = {
        **HybridFamily.fields,
        "partial_rotary_factor": "partial_rotary_factor",
        "full_attention_interval": "full_attention_interval",
        "linear_num_value_heads": "linear_n_heads",
        "linear_num_key_heads": "linear_n_heads_qk",
        "linear_key_head_dim": "linear_d_key",
        "linear_value_head_dim": "linear_d_value",
        "linear_conv_kernel_dim": "linear_kernel_size",
    }
    defaults = {
        **HybridFamily.defaults,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    fixed = {"is_causal": True, "attn_output_gate": True}
    weights = {
        **HybridFamily.weights,
        "blocks.{}.attention.qkv": "layers.{}.linear_attn.in_proj_qkv",
        "blocks.{}.attention.conv_weight": "layers.{}.linear_attn.conv1d.weight",
        "blocks.{}.attention.decay": "layers.{}.linear_attn.in_proj_a",
        "blocks.{}.attention.a_log": "layers.{}.linear_attn.A_log",
        "blocks.{}.attention.dt_bias": "layers.{}.linear_attn.dt_bias",
        "blocks.{}.attention.beta": "layers.{}.linear_attn.in_proj_b",
        "blocks.{}.attention.norm": "layers.{}.linear_attn.norm",
        "blocks.{}.attention.gate": "layers.{}.linear_attn.in_proj_z",
    }
    ignored = (*HybridFamily.ignored, "mtp.*")  # A head for multi-token prediction.
    _towers = ("model.visual.*", "visual.*")
    _other_prefixes: ClassVar[Sequence[str]] = ("model.language_model.",)
    _other_layer_type = "linear_attention"

    def write_config(self, config: Any) -> dict[str, Any]:
        key_heads, d_key, d_value = config._linear._head_sizes
        sizes = {"linear_key_head_dim": d_key, "linear_value_head_dim": d_value}
        return super().write_config(config) | sizes | {"linear_num_key_heads": key_heads}

    def weight_map(self, config: Any) -> Mapping[str, str]:
        linear = (at for at in range(config.n_layers) if not config._is_full(at))
        own = {
            f"blocks.{at}.attention.output": f"layers.{at}.linear_attn.out_proj" for at in linear
        }
        return {**own, **self.weights}


@register_family
class Qwen35VisionFamily(BesideVisionTower, Qwen35Family):
    model_type, kind = "qwen3_5", "qwen3_5"
    architectures = HybridFamily.tower_architectures_of("Qwen3_5")
