"""SigLIP: each pair of an image and a text is scored on its own, by a sigmoid."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat

from burnjax import nn, ops
from burnjax.core import InputError, Module, Param
from burnjax.core.param import uncast
from burnjax.models.dual_encoder import DualEncoder, DualEncoderConfig, DualEncoderFamily
from burnjax.models.encoder import EncoderActivation, EncoderConfig
from burnjax.models.family import Fields, register_family
from burnjax.models.heads import normal_linear
from burnjax.models.layers import keys_from
from burnjax.models.patches import normal_param


class AttentionPooling(Module):
    """A learned query attends to the patches, and an MLP follows."""

    probe: Param  # [1, 1, d_model]
    attention: nn.MultiHeadAttention
    layernorm: nn.LayerNorm
    mlp: Module

    def forward(self, x: Array) -> Array:
        x = self.attention(jnp.broadcast_to(uncast(self.probe), x[:, :1].shape), x)[:, 0]
        return ops.add(x, self.mlp(self.layernorm(x)))


class Siglip(DualEncoder):
    """A SigLIP, or a SigLIP 2 of a fixed resolution. Train it with `train.siglip`.

    It reads a text at its row's last step, even if that is padding. So pad each text to
    `max_positions` tokens and pass no `mask_pad`, as in its pretraining.

    >>> sizes = {"d_model": 4, "d_ff": 8, "n_heads": 2, "n_layers": 1}
    >>> config = models.SiglipConfig(8, input_shape=(3, 32, 32), vision=sizes, text=sizes)
    >>> config.init(key).encode_images(jnp.ones((2, 3, 32, 32))).shape
    (2, 4)
    """

    config: "SiglipConfig"

    def encode_images(self, images: Array) -> Array:
        embeddings: Array = self.image_head(self.vision.norm(self.vision(images)))
        return embeddings

    def _pooled_step(self, tokens: Array, mask_pad: Array | None) -> Array:
        return jnp.full(tokens.shape[:1], tokens.shape[1] - 1)


class SiglipEncoderConfig(EncoderConfig):
    """Either of SigLIP's encoders."""

    activation: EncoderActivation = "gelu_pytorch_tanh"
    epsilon: PositiveFloat = 1e-6


class SiglipConfig(DualEncoderConfig):
    """A SigLIP, whose embeddings are `vision.d_model` wide. The default sizes are those of B/16."""

    vision: SiglipEncoderConfig = SiglipEncoderConfig()
    text: SiglipEncoderConfig = SiglipEncoderConfig()

    def init(self, key: Array) -> Siglip:
        """Return a `Siglip`, with weights drawn from `key`, a scale of 10 and a bias of -10."""
        keys, vision, width = keys_from(key), self.vision, self.vision.d_model
        towers = self._vision_tower(keys, has_class_token=False), self._text_tower(keys)
        attention = nn.MultiHeadAttentionConfig(width, vision.n_heads, dropout=0.0).init(next(keys))
        probe = normal_param(next(keys), 1, 1, width)
        pooling = AttentionPooling(probe, attention, vision._norm(), vision._mlp(next(keys)))
        text_head = normal_linear(next(keys), self.text.d_model, width)
        scale, bias = (Param(jnp.full(1, x, jnp.float32)) for x in (jnp.log(10.0), -10.0))
        return Siglip(*towers, pooling, text_head, scale, bias, self)


@register_family
class SiglipFamily(DualEncoderFamily):
    """SigLIP, for pairs of an image and a text."""

    model_type, config_class = "siglip", SiglipConfig
    architectures = {"SiglipModel": "sigmoid_contrastive"}
    defaults = {
        "vision_config": {"num_channels": 3, "image_size": 224, "patch_size": 16},
        "text_config": {"vocab_size": 32000, "max_position_embeddings": 64},
    }
    fixed = {"vision_use_head": True, "is_causal": False}
    weights = {
        **DualEncoderFamily.weights,
        "image_head.mlp.linear_inner": "vision_model.head.mlp.fc1",
        "image_head.mlp.linear_outer": "vision_model.head.mlp.fc2",
        **{
            f"image_head.{name}": f"vision_model.head.{name}"
            for name in ("probe", "attention", "attention.out_proj", "layernorm")
        },
        "text_head": "text_model.head",
        "logit_bias": "logit_bias",
    }

    def read_config(self, fields: Fields, head: str) -> Fields:
        vision, text = self.table(fields, "vision"), self.table(fields, "text")
        width = text.get("projection_size") or text.get("hidden_size", 768)
        if width != (expected := vision.get("hidden_size", 768)):
            raise InputError(
                f"text_config has the projection_size {width}, but expected the hidden_size of "
                f"vision_config, {expected}."
            )
        return super().read_config(fields, head)

    def write_config(self, config: Any) -> Fields:
        fields, width = super().write_config(config), {"projection_size": config.vision.d_model}
        return fields | {"text_config": fields["text_config"] | width}
