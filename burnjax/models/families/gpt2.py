"""GPT-2."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeInt, PositiveInt

from burnjax import nn
from burnjax.core import Param, field
from burnjax.core.config import FractionBelowOne
from burnjax.core.scope import split_key
from burnjax.models.decoder import BaseDecoder
from burnjax.models.family import (
    Family,
    Fields,
    classifier_dropout,
    register_family,
    token_fields,
    written_token_fields,
)
from burnjax.models.generation_config import GenerationConfig
from burnjax.models.gguf.architectures import Gpt2Architecture
from burnjax.models.heads import DecoderPooler, HeadConfig, decoder_classifier, normal_linear
from burnjax.models.layers import SMALL_NORMAL, TokenEmbedding, TokenModelConfig, checked_tokens


class Gpt(BaseDecoder):
    """A decoder-only language model with GPT-2's architecture.

    Maps `[batch, steps]` tokens to `[batch, steps, vocab_size]`: at each step, the logits of the
    next token. Train it with `train.language_modelling`. When `generate` has filled the context, at
    `max_length`, it goes on from the latest half of it.

    Attributes:
        embedding: The sum of a token embedding and a learned position embedding.
        encoder: The pre-norm layers, which run with a causal mask.
        norm: Follows the last of them.
        head: Makes the logits. By default, its weight is the token embedding's (weight tying).
        pooler: Only in a classifier: what its head reads.
        config: What built the model, which `save_pretrained` needs.

    >>> config = models.GptConfig(vocab_size=4, max_length=4, d_model=4, n_heads=2, n_layers=1)
    >>> gpt = config.init(key)
    >>> gpt.head.weight is gpt.embedding.token.weight
    True
    >>> gpt.generate([[1]], 3, key=key, top_k=2).shape
    (1, 4)
    """

    embedding: TokenEmbedding
    encoder: nn.TransformerEncoder
    norm: nn.LayerNorm
    head: nn.Linear
    pooler: DecoderPooler | None = field(default=None, kw_only=True)
    config: "GptConfig | None" = field(default=None, kw_only=True)

    tp_plan: ClassVar[Mapping[str, str]] = {"embedding.token": "rowwise", "head": "colwise"}

    def features(
        self, tokens: Array, *, mask_pad: Array | None = None, segment_ids: Array | None = None
    ) -> Array:
        if mask_pad is None and segment_ids is None:  # Then even a trace knows the positions.
            self.embedding.check_room(checked_tokens(tokens, None)[0].shape[1])
        return super().features(tokens, mask_pad=mask_pad, segment_ids=segment_ids)

    def input_embeddings(self, tokens: Array, positions: Array) -> Array:
        return self.embedding(tokens, positions=positions)

    @property
    def _blocks(self) -> Sequence[Any]:
        return self.encoder.layers

    def _through_blocks(self, x: Array, mask_pad: Array | None, segment_ids: Array | None) -> Array:
        return self.encoder(x, mask_pad=mask_pad, segment_ids=segment_ids, is_causal=True)

    @property
    def _max_context(self) -> int:
        return self.embedding.max_length


class GptConfig(TokenModelConfig, HeadConfig):
    """GPT-2's architecture. The defaults are those of GPT-2 small.

    Attributes:
        head: What the model returns.
        tie_embeddings: Whether the language-modelling head shares the embedding's weight.
        embedding_dropout: The dropout probability on the embeddings. By default, `dropout`.
        attention_dropout: That on the attention weights. By default, `dropout`.
        classifier_dropout: That before a token classifier.
        pad_token: The token that pads a sequence, which a classifier skips.
        stop_tokens: Those that end a text in `generate`.
        generation: The other defaults of `generate`. Without them, it samples.
    """

    vocab_size: PositiveInt = 50257
    max_length: PositiveInt = 1024
    d_model: PositiveInt = 768
    n_heads: PositiveInt = 12
    n_layers: PositiveInt = 12
    head: Literal["causal_lm", "sequence_classification", "token_classification"] = "causal_lm"
    tie_embeddings: bool = True
    embedding_dropout: FractionBelowOne | None = None
    attention_dropout: FractionBelowOne | None = None
    classifier_dropout: FractionBelowOne = 0.1
    pad_token: NonNegativeInt | None = None
    stop_tokens: tuple[int, ...] = ()
    generation: GenerationConfig | None = None

    def init(self, key: Array) -> Gpt:
        """Return a `Gpt`, with weights drawn from `key`.

        Embeddings and matrices are normal with a standard deviation of 0.02, which is divided by
        `sqrt(2 * n_layers)` in the projections that add to the residual stream. Biases start at 0.
        """
        embedding_key, layers_key = split_key(key, 2)
        embedding = self._embedding(embedding_key).replace(
            dropout=self._dropout(self.embedding_dropout)
        )
        layers = [self._layer(key) for key in split_key(layers_key, self.n_layers)]
        head, pooler = nn.Linear(embedding.token.weight, layout="col"), None
        if self._classifies:
            options = self.d_model, self.classifier_dropout, self.pad_token
            head, pooler = decoder_classifier(self, jax.random.fold_in(key, 2), *options)
        elif not self.tie_embeddings:
            head = normal_linear(jax.random.fold_in(key, 2), self.d_model, self.vocab_size, False)
        norm = nn.LayerNormConfig(self.d_model).init()
        return Gpt(embedding, nn.TransformerEncoder(layers), norm, head, pooler=pooler, config=self)

    def _dropout(self, own: float | None) -> nn.Dropout:
        return nn.Dropout(self.dropout if own is None else own)

    def _layer(self, key: Array) -> nn.TransformerEncoderLayer:
        mlp_keys, attention_keys = map(split_key, split_key(key, 2), (2, 4))
        d_model, norm = self.d_model, nn.LayerNormConfig(self.d_model)
        # Two projections a layer add to the residual stream, whose variance should not grow.
        residual = math.sqrt(2 * self.n_layers)
        attention = nn.MultiHeadAttention(
            query=_linear(attention_keys[0], d_model, d_model),
            key=_linear(attention_keys[1], d_model, d_model),
            value=_linear(attention_keys[2], d_model, d_model),
            output=_linear(attention_keys[3], d_model, d_model, divisor=residual),
            dropout=self._dropout(self.attention_dropout),
            n_heads=self.n_heads,
            quiet_softmax=False,
        )
        mlp = nn.PositionWiseFeedForward(
            linear_inner=_linear(mlp_keys[0], d_model, self._d_ff),
            linear_outer=_linear(mlp_keys[1], self._d_ff, d_model, divisor=residual),
            dropout=nn.Dropout(0.0),  # GPT-2 has none here.
            activation=nn.Gelu(approximate=True),
        )
        return nn.TransformerEncoderLayer(
            attention, mlp, norm.init(), norm.init(), nn.Dropout(self.dropout), norm_first=True
        )


def _linear(key: Array, d_input: int, d_output: int, divisor: float = 1) -> nn.Linear:
    """Weights from `N(0, 0.02²)`, divided by `divisor`, and a bias of zeros."""
    drawn = nn.LinearConfig(d_input, d_output, bias=False, initializer=SMALL_NORMAL).init(key)
    return nn.Linear(Param(drawn.matrix / divisor), Param(jnp.zeros(d_output, jnp.float32)))


@register_family
class Gpt2Family(Family):
    """GPT-2: a language model, or for data with targets a classifier."""

    model_type, config_class, prefix = "gpt2", GptConfig, "transformer."
    architectures = {
        "GPT2LMHeadModel": "causal_lm",
        "GPT2Model": "causal_lm",  # The head is tied, so it needs no weights.
        "GPT2ForSequenceClassification": "sequence_classification",
        "GPT2ForTokenClassification": "token_classification",
    }
    fields = {
        "vocab_size": "vocab_size",
        "n_positions": "max_length",
        "n_embd": "d_model",
        "n_inner": "d_ff",
        "n_head": "n_heads",
        "n_layer": "n_layers",
        "resid_pdrop": "dropout",
        "embd_pdrop": "embedding_dropout",
        "attn_pdrop": "attention_dropout",
        "tie_word_embeddings": "tie_embeddings",
    }
    defaults = {
        "n_inner": None,
        "tie_word_embeddings": True,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1),
    }
    fixed = {
        "activation_function": "gelu_new",
        "is_causal": True,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }
    weights = {
        "embedding.token": "wte",
        "embedding.position": "wpe",
        "encoder.layers.{}.norm1": "h.{}.ln_1",
        "encoder.layers.{}.self_attn.in_proj_weight": "h.{}.attn.c_attn.weight",
        "encoder.layers.{}.self_attn.in_proj_bias": "h.{}.attn.c_attn.bias",
        "encoder.layers.{}.self_attn.out_proj": "h.{}.attn.c_proj",
        "encoder.layers.{}.norm2": "h.{}.ln_2",
        "encoder.layers.{}.linear1": "h.{}.mlp.c_fc",
        "encoder.layers.{}.linear2": "h.{}.mlp.c_proj",
        "norm": "ln_f",
    }
    head_weights = {
        "causal_lm": {"head": "lm_head"},
        "sequence_classification": {"head": "score"},
        "token_classification": {"head": "classifier"},
    }
    transposed = ("h.*.c_*.weight",)  # Its Conv1D is a Linear in the "row" layout.
    # Older files hold the causal mask.
    ignored = ("*.attn.bias", "*.attn.masked_bias", "lm_head.*", "score.*", "classifier.*")
    _buffers = ("*.attn.bias", "*.attn.masked_bias")
    _aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    _gguf = Gpt2Architecture("gpt2")
    kind, batch_size = "gpt", 8
    scratch_options = {"d_model": 128, "n_heads": 4, "n_layers": 4, "dropout": 0.0}
    reset_options = (
        *Family.reset_options,
        *("dropout", "embedding_dropout", "attention_dropout", "classifier_dropout", "pad_token"),
    )

    def read_config(self, fields: Fields, head: str) -> Fields:
        fields = self._with_aliases_applied(fields)
        more = {**token_fields(fields), "classifier_dropout": classifier_dropout(fields)}
        return super().read_config(fields, head) | more

    def write_config(self, config: Any) -> Fields:
        return super().write_config(config) | {
            "embd_pdrop": config._dropout(config.embedding_dropout).prob,
            "attn_pdrop": config._dropout(config.attention_dropout).prob,
            **written_token_fields(config),
            "classifier_dropout": config.classifier_dropout,
        }
