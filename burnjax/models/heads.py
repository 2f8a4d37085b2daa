"""What the families of pretrained Transformers share: their heads, and a few layers."""

from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array, lax
from pydantic import Field, PositiveInt, model_validator

from burnjax import nn, ops
from burnjax.core import Config, Module, Param
from burnjax.core.config import Fraction
from burnjax.core.scope import split_key
from burnjax.models.layers import SMALL_NORMAL

# By their names in a config.json.
ActivationName = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"]
ACTIVATIONS: dict[str, Any] = {
    "gelu": nn.GeluConfig(),
    "gelu_new": nn.GeluApproximateConfig(),
    "gelu_pytorch_tanh": nn.GeluApproximateConfig(),
    "relu": nn.ReluConfig(),
    "silu": nn.SiluConfig(),
    "swish": nn.SiluConfig(),
}


class HeadConfig(Config):
    """The options of a classifier, for a config with a field `head`.

    Attributes:
        d_output: The number of a classifier's outputs. transformers' `num_labels`.
        labels: Their names, if known. transformers' `id2label`.
    """

    d_output: PositiveInt | None = Field(default=None, kw_only=True)
    labels: tuple[str, ...] = Field(default=(), kw_only=True)

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        if self._classifies != (self.d_output is not None):
            needs = "needs one" if self._classifies else "takes none"
            raise ValueError(f"d_output is {self.d_output}, but the head {self._head!r} {needs}.")
        if self.labels and len(self.labels) != self.d_output:
            raise ValueError(
                f"there are {len(self.labels)} labels, but d_output is {self.d_output}."
            )
        return self

    @property
    def _head(self) -> str:
        return str(vars(self)["head"])

    @property
    def _classifies(self) -> bool:
        return self._head.endswith("classification")


class DecoderPooler(Module):
    """What a decoder's classifier reads: each row's last real step, or every step."""

    dropout: nn.Dropout
    takes_last: bool
    pad_token: int | None

    def forward(self, x: Array, tokens: Array, mask_pad: Array | None) -> Array:
        if not self.takes_last:
            return self.dropout(x)
        is_padding = jnp.asarray(tokens) == (-1 if self.pad_token is None else self.pad_token)
        is_padding |= False if mask_pad is None else mask_pad
        last = jnp.where(is_padding, 0, jnp.arange(x.shape[1])[None]).max(1)
        return jnp.take_along_axis(x, last[:, None, None], 1)[:, 0]


def check_not_packed(segment_ids: Array | None) -> None:
    if segment_ids is not None:
        raise ValueError(
            "A sequence classifier got segment_ids, but gives one result for each row. Pad the "
            "documents instead, or pool each one's part of `features`."
        )


def decoder_classifier(
    config: HeadConfig, key: Array, d_model: int, dropout: Fraction, pad_token: int | None
) -> tuple[nn.Linear, DecoderPooler]:
    takes_last = config._head == "sequence_classification"
    head = normal_linear(key, d_model, config.d_output or 0, bias=not takes_last)
    return head, DecoderPooler(nn.Dropout(0.0 if takes_last else dropout), takes_last, pad_token)


def normal_linear(
    key: Array, d_input: int, d_output: int, bias: bool = True, initializer: Any = SMALL_NORMAL
) -> nn.Linear:
    """Normal weights in PyTorch's layout, and a bias of zeros."""
    config = nn.LinearConfig(d_input, d_output, bias=False, initializer=initializer, layout="col")
    return nn.Linear(
        config.init(key).weight, Param(jnp.zeros(d_output, jnp.float32)) if bias else None, "col"
    )


def normal_embedding(key: Array, count: int, d_model: int) -> nn.Embedding:
    return nn.EmbeddingConfig(count, d_model, initializer=SMALL_NORMAL).init(key)


def normal_mlp(
    key: Array,
    d_model: int,
    d_ff: int,
    activation: ActivationName,
    dropout: float = 0.0,
    **options: Any,
) -> nn.PositionWiseFeedForward:
    inner_key, outer_key = split_key(key, 2)
    return nn.PositionWiseFeedForward(
        normal_linear(inner_key, d_model, d_ff, **options),
        normal_linear(outer_key, d_ff, d_model, **options),
        nn.Dropout(dropout),
        ACTIVATIONS[activation].init(),
    )


def embedded(table: nn.Embedding, indices: Array, padding_index: int | None) -> Array:
    """Look up rows. That of padding gets no gradient from this, as with PyTorch's `padding_idx`."""
    x = table(indices)
    if padding_index is None:
        return x
    return ops.mask_where(x, (indices == padding_index)[..., None], lax.stop_gradient(x))
