"""The Vision Transformer (ViT)."""

from typing import Any, ClassVar, Literal, Self

from jax import Array
from pydantic import PositiveInt, model_validator

from burnjax import nn
from burnjax.core import Config
from burnjax.core.config import FractionBelowOne
from burnjax.models.encoder import ENCODER_FIELDS, EncoderConfig
from burnjax.models.family import Family, Fields, register_family
from burnjax.models.heads import HeadConfig, normal_linear
from burnjax.models.layers import keys_from
from burnjax.models.origin import PretrainedModel
from burnjax.models.patches import (
    PatchEmbedding,
    check_patches,
    patch_embedding,
    read_shapes,
    written_shapes,
)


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
        return self.norm(self._before_norm(images)[:, 0])

    def hidden_states(self, images: Array) -> Array:
        """Return `[batch, 1 + patches, d_model]`: the class token's, and each patch's by rows."""
        return self.norm(self._before_norm(images))

    def _before_norm(self, images: Array) -> Array:
        x = self.embedding(images)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, images: Array) -> Array:
        x = self.features(images)
        return x if self.head is None else self.head(x)


class VitConfig(EncoderConfig, HeadConfig):
    """A Vision Transformer. The default sizes are those of ViT-B/16.

    Attributes:
        head: What the model returns.
        input_shape: `(channels, height, width)` of one image.
        patch_size: The height and width of a patch.
        qkv_bias: Whether the query, key and value projections have a bias.
        dropout: The dropout probability on the embeddings and before each residual sum.
    """

    head: Literal["none", "image_classification"] = "image_classification"
    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 224, 224)
    patch_size: tuple[PositiveInt, PositiveInt] = (16, 16)
    qkv_bias: bool = True
    dropout: FractionBelowOne = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_patches(self.input_shape, self.patch_size)
        return self

    def init(self, key: Array) -> Vit:
        """Return a `Vit`, with weights drawn from `key`."""
        keys, width = keys_from(key), self.d_model
        head = None if self.d_output is None else normal_linear(next(keys), width, self.d_output)
        embedding = patch_embedding(keys, self.input_shape, self.patch_size, width, self.dropout)
        return Vit(embedding, self._blocks(keys), self._norm(), head, self)

    def _attention_config(self, number: int) -> Any:
        return super()._attention_config(number).replace(qkv_bias=self.qkv_bias)

    def _block(self, key: Array, number: int) -> nn.TransformerBlock:
        dropouts = {name: nn.Dropout(self.dropout) for name in ("dropout", "mlp_dropout")}
        return super()._block(key, number).replace(**dropouts)


@register_family
class VitFamily(Family):
    """A Vision Transformer."""

    config_class: ClassVar[type[Config]] = VitConfig
    model_type, prefix = "vit", "vit."
    architectures = {"ViTModel": "none", "ViTForImageClassification": "image_classification"}
    fields = {
        **ENCODER_FIELDS,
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
    _renamed_modules = {
        "encoder.layer.": "layers.",
        **{f".attention.{name}.": f".{name[0]}_proj." for name in ("query", "key", "value")},
        ".attention.output.dense.": ".attention.o_proj.",
        ".intermediate.dense.": ".mlp.fc1.",
        ".output.dense.": ".mlp.fc2.",
    }
    _pixel_mean = _pixel_std = (0.5, 0.5, 0.5)

    def read_config(self, fields: Fields, head: str) -> Fields:
        return super().read_config(fields, head) | read_shapes(fields)

    def write_config(self, config: Any) -> Fields:
        return super().write_config(config) | written_shapes(config.input_shape, config.patch_size)
