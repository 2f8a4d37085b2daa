"""The Vision Transformer (ViT)."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat, PositiveInt, model_validator

from burnjax import nn, ops
from burnjax._utils.checks import FLOATS, operand
from burnjax.core import Module, Param
from burnjax.core.config import FractionBelowOne
from burnjax.core.param import dtype_of, uncast
from burnjax.core.scope import split_key
from burnjax.models.family import Family, Fields, register_family
from burnjax.models.heads import ActivationName, HeadConfig, normal_linear, normal_mlp
from burnjax.models.layers import SMALL_NORMAL, keys_from
from burnjax.models.origin import PretrainedModel
from burnjax.nn._internal import check_divides


class PatchEmbedding(Module):
    projection: nn.Conv2d
    class_token: Param  # [1, 1, d_model]
    positions: Param  # [1, 1 + patches, d_model]
    dropout: nn.Dropout
    input_shape: tuple[int, int, int]

    def forward(self, images: Array) -> Array:
        images = operand("The ViT", images, FLOATS, "images")
        if images.shape[1:] != self.input_shape:
            raise ValueError(
                f"The ViT got images of shape {images.shape}, but expected (batch, "
                f"{', '.join(map(str, self.input_shape))}). Put the channels first, and resize."
            )
        x = self.projection(ops.cast(images, dtype_of(self.projection.weight)))
        x, first = ops.swap_dims(ops.flatten(x, 2), 1, 2), uncast(self.class_token)
        x = ops.cat([jnp.broadcast_to(first, (x.shape[0], 1, x.shape[2])), x], 1)
        return self.dropout(ops.add(x, uncast(self.positions)))


class Vit(PretrainedModel):
    """A Vision Transformer from `[batch, channels, height, width]` to `[batch, d_output]`.

    Without a head, it returns its `features`.

    Attributes:
        embedding: The patches' projections after a class token, plus their positions' embeddings.
        blocks: The pre-norm layers.
        norm: Follows the last of them.
        head: The linear classifier, or None.
        config: What built the model.

    >>> sizes = {"patch_size": (4, 4), "d_model": 4, "d_ff": 8, "n_heads": 2, "n_layers": 1}
    >>> vit = models.VitConfig(input_shape=(1, 8, 8), d_output=3, **sizes).init(key)
    >>> vit(jnp.ones((2, 1, 8, 8))).shape
    (2, 3)
    """

    embedding: PatchEmbedding
    blocks: list[nn.TransformerBlock]
    norm: nn.LayerNorm
    head: nn.Linear | None
    config: "VitConfig"

    def features(self, images: Array) -> Array:
        """Return the class token's final hidden state, `[batch, d_model]`."""
        x = self.embedding(images)
        for block in self.blocks:
            x = block(x)
        return self.norm(x[:, 0])

    def forward(self, images: Array) -> Array:
        x = self.features(images)
        return x if self.head is None else self.head(x)


class VitConfig(HeadConfig):
    """A Vision Transformer. The default sizes are those of ViT-B/16.

    Attributes:
        head: What the model returns.
        input_shape: `(channels, height, width)` of one image.
        patch_size: The height and width of a patch.
        d_model: The size of the embeddings and of the hidden states.
        d_ff: The hidden size of each MLP.
        n_heads: The number of attention heads. It must divide `d_model`.
        n_layers: The number of Transformer layers.
        activation: The MLP's, by its name in transformers.
        epsilon: That of the layer norms.
        qkv_bias: Whether the query, key and value projections have a bias.
        dropout: The dropout probability on the embeddings and before each residual sum.
        attention_dropout: That on the attention weights.
    """

    head: Literal["none", "image_classification"] = "image_classification"
    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 224, 224)
    patch_size: tuple[PositiveInt, PositiveInt] = (16, 16)
    d_model: PositiveInt = 768
    d_ff: PositiveInt = 3072
    n_heads: PositiveInt = 12
    n_layers: PositiveInt = 12
    activation: ActivationName = "gelu"
    epsilon: PositiveFloat = 1e-12
    qkv_bias: bool = True
    dropout: FractionBelowOne = 0.0
    attention_dropout: FractionBelowOne = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        if not self._patches:
            raise ValueError(
                f"patch_size is {self.patch_size}, but an image is {self.input_shape}."
            )
        return self

    @property
    def _patches(self) -> int:
        return (self.input_shape[1] // self.patch_size[0]) * (
            self.input_shape[2] // self.patch_size[1]
        )

    def init(self, key: Array) -> Vit:
        """Return a `Vit`, with weights drawn from `key`."""
        keys, width, size = keys_from(key), self.d_model, self.patch_size
        head = None if self.d_output is None else normal_linear(next(keys), width, self.d_output)
        projection = nn.Conv2dConfig((self.input_shape[0], width), size, stride=size).init(
            next(keys)
        )
        class_token, positions = (
            Param(SMALL_NORMAL.std * jax.random.normal(next(keys), (1, count, width), jnp.float32))
            for count in (1, 1 + self._patches)
        )
        dropout = nn.Dropout(self.dropout)
        embedding = PatchEmbedding(projection, class_token, positions, dropout, self.input_shape)
        blocks = [self._block(next(keys)) for _ in range(self.n_layers)]
        return Vit(embedding, blocks, self._norm(), head, self)

    def _norm(self) -> nn.LayerNorm:
        return nn.LayerNormConfig(self.d_model, epsilon=self.epsilon).init()

    def _block(self, key: Array) -> nn.TransformerBlock:
        attention_key, mlp_key = split_key(key, 2)
        attention = nn.AttentionConfig(
            self.d_model,
            self.n_heads,
            dropout=self.attention_dropout,
            qkv_bias=self.qkv_bias,
            initializer=SMALL_NORMAL,
        )
        return nn.TransformerBlock(
            self._norm(),
            attention.init(attention_key),
            self._norm(),
            normal_mlp(mlp_key, self.d_model, self.d_ff, self.activation),
            dropout=nn.Dropout(self.dropout),
            mlp_dropout=nn.Dropout(self.dropout),
        )


@register_family
class VitFamily(Family):
    """A Vision Transformer."""

    model_type, config_class, prefix = "vit", VitConfig, "vit."
    architectures = {"ViTModel": "none", "ViTForImageClassification": "image_classification"}
    fields = {
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "hidden_act": "activation",
        "layer_norm_eps": "epsilon",
        "qkv_bias": "qkv_bias",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }
    defaults = {
        "num_channels": 3,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "qkv_bias": True,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }
    weights = {
        "embedding.projection": "embeddings.patch_embeddings.projection",
        "embedding.class_token": "embeddings.cls_token",
        "embedding.positions": "embeddings.position_embeddings",
        "blocks.{}.attention_norm": "encoder.layer.{}.layernorm_before",
        "blocks.{}.attention.query": "encoder.layer.{}.attention.attention.query",
        "blocks.{}.attention.key": "encoder.layer.{}.attention.attention.key",
        "blocks.{}.attention.value": "encoder.layer.{}.attention.attention.value",
        "blocks.{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "blocks.{}.mlp_norm": "encoder.layer.{}.layernorm_after",
        "blocks.{}.mlp.linear_inner": "encoder.layer.{}.intermediate.dense",
        "blocks.{}.mlp.linear_outer": "encoder.layer.{}.output.dense",
        "norm": "layernorm",
    }
    head_weights = {"image_classification": {"head": "classifier"}}
    ignored = ("pooler.*", "classifier.*", "decoder.*", "embeddings.mask_token")
    scratch_options = {"d_output": 1000, "d_model": 128, "d_ff": 512, "n_heads": 4, "n_layers": 4}
    _pixel_mean = _pixel_std = (0.5, 0.5, 0.5)

    def read_config(self, fields: Fields, head: str) -> Fields:
        sizes = fields["image_size"], fields["patch_size"]
        image, patch = ([x, x] if isinstance(x, int) else x for x in sizes)
        shapes = {"input_shape": [fields["num_channels"], *image], "patch_size": patch}
        return super().read_config(fields, head) | shapes

    def write_config(self, config: Any) -> Fields:
        sizes = {"image_size": config.input_shape[1:], "patch_size": config.patch_size}
        sides = {name: x[0] if x[0] == x[1] else x for name, x in sizes.items()}
        return super().write_config(config) | sides | {"num_channels": config.input_shape[0]}
