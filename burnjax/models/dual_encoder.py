"""What CLIP and SigLIP share: an encoder of images and one of texts, which embed into one space."""

import abc
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveInt, model_validator

from burnjax import nn, ops
from burnjax.core import Config, InputError, Module, Param
from burnjax.core.dtypes import upcast
from burnjax.core.param import uncast
from burnjax.models.encoder import ENCODER_FIELDS, EncoderConfig
from burnjax.models.family import Family, Fields
from burnjax.models.heads import normal_embedding
from burnjax.models.layers import TokenEmbedding, checked_tokens, positions_of
from burnjax.models.origin import PretrainedModel
from burnjax.models.patches import (
    PatchEmbedding,
    check_patches,
    grid_of,
    normal_param,
    read_shapes,
    written_shapes,
)
from burnjax.nn._internal import check_room


class Tower(Module):
    """An encoder, whose caller applies the final `norm` to the steps that it reads."""

    embedding: Module
    input_norm: nn.LayerNorm | None
    blocks: list[nn.TransformerBlock]
    norm: nn.LayerNorm

    def forward(self, inputs: Array, mask_pad: Array | None = None, **positions: Array) -> Array:
        x: Array = self.embedding(inputs, **positions)
        x = x if self.input_norm is None else self.input_norm(x)
        for block in self.blocks:
            x = block(x, mask_pad=mask_pad)
        return x


class DualEncoder(PretrainedModel):
    vision: Tower
    text: Tower
    image_head: Module
    text_head: nn.Linear
    logit_scale: Param
    logit_bias: Param | None
    config: "DualEncoderConfig"

    @abc.abstractmethod
    def encode_images(self, images: Array) -> Array:
        """Map `[batch, channels, height, width]` to `[batch, width]`, which is not normalized."""

    @abc.abstractmethod
    def _pooled_step(self, tokens: Array, mask_pad: Array | None) -> Array:
        """Return the step of each row that stands for its text."""

    def encode_texts(self, tokens: Array, *, mask_pad: Array | None = None) -> Array:
        """Map `[batch, steps]` tokens to `[batch, width]`, which is not normalized."""
        tokens, mask_pad = checked_tokens(tokens, mask_pad)
        check_room("The model", 0, tokens.shape[1], self.config.max_positions, "Truncate the text.")
        x = self.text(tokens, mask_pad, positions=positions_of(tokens, mask_pad, None))
        step = self._pooled_step(tokens, mask_pad)
        return self.text_head(self.text.norm(jnp.take_along_axis(x, step[:, None, None], 1)[:, 0]))

    def logits(self, image_embeddings: Array, text_embeddings: Array) -> Array:
        """Return `[images, texts]`: the cosine similarities, scaled and with any bias."""
        images, texts = (
            ops.vector_normalize(upcast(x), 2, 1) for x in (image_embeddings, text_embeddings)
        )
        # Not `ops.matmul`, which mixed precision would round before a scale of about 100.
        logits = jnp.exp(upcast(uncast(self.logit_scale))).reshape(()) * (images @ texts.T)
        return logits if self.logit_bias is None else logits + uncast(self.logit_bias).reshape(())

    def forward(self, images: Array, tokens: Array, *, mask_pad: Array | None = None) -> Array:
        """Return `[images, texts]` logits, which transformers calls `logits_per_image`."""
        return self.logits(self.encode_images(images), self.encode_texts(tokens, mask_pad=mask_pad))


class DualEncoderConfig(Config):
    """What the configs of CLIP and SigLIP share.

    Attributes:
        vocab_size: The number of different tokens.
        max_positions: The most tokens that a text may have.
        input_shape: `(channels, height, width)` of one image.
        patch_size: The height and width of a patch.
        vision: The sizes of the images' encoder.
        text: Those of the texts'.
    """

    vocab_size: PositiveInt
    max_positions: PositiveInt = 64
    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 224, 224)
    patch_size: tuple[PositiveInt, PositiveInt] = (16, 16)
    vision: EncoderConfig = EncoderConfig()
    text: EncoderConfig = EncoderConfig()

    @model_validator(mode="after")
    def _check_patches(self) -> Self:
        check_patches(self.input_shape, self.patch_size)
        return self

    @property
    def _vision_layers(self) -> int:
        return self.vision.n_layers

    @property
    def _text_layers(self) -> int:
        return self.text.n_layers

    def _vision_tower(self, keys: Iterator[Array], has_class_token: bool) -> Tower:
        """With a class token it is CLIP's, which has a norm in the place of the patches' bias."""
        vision, size, shape = self.vision, self.patch_size, self.input_shape
        width, (rows, columns) = vision.d_model, grid_of(shape, size)
        conv = nn.Conv2dConfig((shape[0], width), size, stride=size, bias=not has_class_token)
        first = normal_param(next(keys), width) if has_class_token else None
        positions = normal_param(next(keys), has_class_token + rows * columns, width)
        embedding = PatchEmbedding(conv.init(next(keys)), first, positions, nn.Dropout(0.0), shape)
        input_norm = vision._norm() if has_class_token else None
        return Tower(embedding, input_norm, vision._blocks(keys), vision._norm())

    def _text_tower(self, keys: Iterator[Array]) -> Tower:
        token, position = (
            normal_embedding(next(keys), count, self.text.d_model)
            for count in (self.vocab_size, self.max_positions)
        )
        embedding = TokenEmbedding(token, position, nn.Dropout(0.0))
        return Tower(embedding, None, self.text._blocks(keys), self.text._norm())


_TOWER_FIELDS = {**ENCODER_FIELDS, "attention_dropout": "attention_dropout"}
_BLOCK_WEIGHTS = {
    "attention_norm": "layer_norm1",
    **{f"attention.{x}": f"self_attn.{x[0]}_proj" for x in ("query", "key", "value")},
    "attention.output": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp.linear_inner": "mlp.fc1",
    "mlp.linear_outer": "mlp.fc2",
}


class DualEncoderFamily(Family):
    """Its config.json has a table for each encoder, whose fields default to the config's."""

    weights: ClassVar[Mapping[str, str]] = {
        **{
            f"{tower}.blocks.{{}}.{ours}": f"{tower}_model.encoder.layers.{{}}.{theirs}"
            for tower in ("vision", "text")
            for ours, theirs in _BLOCK_WEIGHTS.items()
        },
        "vision.embedding.projection": "vision_model.embeddings.patch_embedding",
        "vision.embedding.positions": "vision_model.embeddings.position_embedding.weight",
        "vision.norm": "vision_model.post_layernorm",
        "text.embedding.token": "text_model.embeddings.token_embedding",
        "text.embedding.position": "text_model.embeddings.position_embedding",
        "text.norm": "text_model.final_layer_norm",
        "logit_scale": "logit_scale",
    }
    ignored = _buffers = ("*.position_ids",)
    head_layers, learning_rate, batch_size = ("image_head", "text_head"), 1e-5, 32
    _layer_counts: ClassVar[Mapping[str, str]] = {
        "_vision_layers": "vision_model",
        "_text_layers": "text_model",
    }
    _uses_image_processor = True

    def table(self, fields: Fields, tower: str) -> Fields:
        """Return the fields of one encoder, with the defaults filled in."""
        given = fields.get(name := f"{tower}_config") or {}
        if not isinstance(given, dict):
            raise InputError(f"{name} is {given!r:.80}, but expected a table.")
        self._check_fixed(given, self.fixed)
        return {**self.defaults[name], **given}

    def read_config(self, fields: Fields, head: str) -> Fields:
        tables = {tower: self.table(fields, tower) for tower in ("vision", "text")}
        towers = {
            tower: {
                ours: table[theirs] for theirs, ours in _TOWER_FIELDS.items() if theirs in table
            }
            for tower, table in tables.items()
        }
        text = tables["text"]
        sizes = {"vocab_size": text["vocab_size"], "max_positions": text["max_position_embeddings"]}
        return super().read_config(fields, head) | towers | sizes | read_shapes(tables["vision"])

    def write_config(self, config: Any) -> Fields:
        vision, text = (
            {theirs: getattr(tower, ours) for theirs, ours in _TOWER_FIELDS.items()}
            for tower in (config.vision, config.text)
        )
        vision |= written_shapes(config.input_shape, config.patch_size)
        text |= {"vocab_size": config.vocab_size, "max_position_embeddings": config.max_positions}
        return super().write_config(config) | {"vision_config": vision, "text_config": text}

    def max_length(self, config: Any) -> int:
        return int(config.max_positions)

    def _field_name(self, option: str, fields: Mapping[str, Any]) -> str:
        tower, _, inner = re.sub(r"^_(\w+)_layers$", r"\1.n_layers", option).partition(".")
        if tower not in ("vision", "text"):
            return super()._field_name(option, fields)
        names = {ours: theirs for theirs, ours in _TOWER_FIELDS.items()}
        return f"{tower}_config.{names.get(inner, inner)}".removesuffix(".")
