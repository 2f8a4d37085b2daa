"""What the Transformer encoders share: their sizes, and how those make a block."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from jax import Array
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from burnjax import nn, ops
from burnjax.core import Config, Module
from burnjax.core.config import FractionBelowOne
from burnjax.core.scope import split_key
from burnjax.models.heads import ACTIVATIONS, ActivationName, normal_linear
from burnjax.models.layers import SMALL_NORMAL
from burnjax.nn._internal import check_divides

EncoderActivation = Literal[ActivationName, "quick_gelu"]

# The names of `EncoderConfig`'s options in most of transformers' configs.
ENCODER_FIELDS = {
    "hidden_size": "d_model",
    "intermediate_size": "d_ff",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "hidden_act": "activation",
    "layer_norm_eps": "epsilon",
}


class QuickGelu(Module):
    """CLIP's approximation of GELU: `x * sigmoid(1.702 * x)`."""

    def forward(self, x: Array) -> Array:
        return ops.mul(x, ops.sigmoid(ops.mul_scalar(x, 1.702)))


def activation_of(name: EncoderActivation) -> Module:
    layer: Module = QuickGelu() if name == "quick_gelu" else ACTIVATIONS[name].init()
    return layer


class EncoderConfig(Config):
    """A stack of Transformer layers. A family overrides the parts in which it differs.

    Attributes:
        d_model: The size of the embeddings and of the hidden states.
        d_ff: The hidden size of each MLP.
        n_heads: The number of attention heads. It must divide `d_model`.
        n_layers: The number of Transformer layers.
        activation: The MLP's, by its name in transformers.
        epsilon: That of the layer norms.
        attention_dropout: The dropout probability on the attention weights.
    """

    d_model: PositiveInt = Field(default=768, kw_only=True)
    d_ff: PositiveInt = Field(default=3072, kw_only=True)
    n_heads: PositiveInt = Field(default=12, kw_only=True)
    n_layers: PositiveInt = Field(default=12, kw_only=True)
    activation: EncoderActivation = Field(default="gelu", kw_only=True)
    epsilon: PositiveFloat = Field(default=1e-12, kw_only=True)
    attention_dropout: FractionBelowOne = Field(default=0.0, kw_only=True)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        return self

    def _norm(self) -> nn.LayerNorm:
        return nn.LayerNormConfig(self.d_model, epsilon=self.epsilon).init()

    def _attention_config(self, number: int) -> Any:
        return nn.AttentionConfig(
            self.d_model, self.n_heads, dropout=self.attention_dropout, initializer=SMALL_NORMAL
        )

    def _mlp(self, key: Array) -> Module:
        inner_key, outer_key = split_key(key, 2)
        return nn.PositionWiseFeedForward(
            normal_linear(inner_key, self.d_model, self.d_ff),
            normal_linear(outer_key, self.d_ff, self.d_model),
            nn.Dropout(0.0),
            activation_of(self.activation),
        )

    def _gated_mlp(
        self, key: Array, d_ff: int, activation: EncoderActivation, bias: bool, dropout: float = 0.0
    ) -> nn.GatedMlp:
        gate_key, up_key, down_key = split_key(key, 3)
        gate, up = (normal_linear(x, self.d_model, d_ff, bias) for x in (gate_key, up_key))
        down = normal_linear(down_key, d_ff, self.d_model, bias)
        return nn.GatedMlp(gate, up, down, nn.Dropout(dropout), activation_of(activation))

    def _block(self, key: Array, number: int) -> nn.TransformerBlock:
        """Pre-norm, and without dropout on its sublayers' outputs."""
        attention_key, mlp_key = split_key(key, 2)
        attention = self._attention_config(number).init(attention_key)
        return nn.TransformerBlock(self._norm(), attention, self._norm(), self._mlp(mlp_key))

    def _blocks(self, keys: Iterator[Array]) -> list[nn.TransformerBlock]:
        return [self._block(next(keys), number) for number in range(self.n_layers)]
