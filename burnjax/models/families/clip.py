"""CLIP: images and texts are matched by a softmax over their similarities."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from burnjax.core import InputError, Param
from burnjax.models.dual_encoder import DualEncoder, DualEncoderConfig, DualEncoderFamily
from burnjax.models.encoder import EncoderActivation, EncoderConfig
from burnjax.models.family import Fields, register_family
from burnjax.models.heads import normal_linear
from burnjax.models.layers import keys_from

_HIGHEST = 2  # As eos_token_id, transformers takes this to mean each row's highest token.


class Clip(DualEncoder):
    """A CLIP. It reads an image at its class token, and a text at the token that ends it.

    Train it with `train.clip`.

    >>> sizes = {"d_model": 4, "d_ff": 8, "n_heads": 2, "n_layers": 1}
    >>> config = models.ClipConfig(8, input_shape=(3, 32, 32), vision=sizes, text=sizes)
    >>> config.init(key)(jnp.ones((2, 3, 32, 32)), jnp.array([[1, 7]])).shape
    (2, 1)
    """

    config: "ClipConfig"

    def encode_images(self, images: Array) -> Array:
        embeddings: Array = self.image_head(self.vision.norm(self.vision(images)[:, 0]))
        return embeddings

    def _pooled_step(self, tokens: Array, mask_pad: Array | None) -> Array:
        if (eos := self.config.eos_token) is None:
            scores = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        else:
            scores = tokens if eos == _HIGHEST else (tokens == eos).astype(int)
        return (scores if mask_pad is None else jnp.where(mask_pad, -1, scores)).argmax(1)


class ClipVisionConfig(EncoderConfig):
    """CLIP's encoder of images."""

    activation: EncoderActivation = "quick_gelu"
    epsilon: PositiveFloat = 1e-5


class ClipTextConfig(ClipVisionConfig):
    """CLIP's encoder of texts, whose attention is causal."""

    d_model: PositiveInt = 512
    d_ff: PositiveInt = 2048
    n_heads: PositiveInt = 8

    def _attention_config(self, number: int) -> Any:
        return super()._attention_config(number).replace(is_causal=True)


class ClipConfig(DualEncoderConfig):
    """A CLIP. The default sizes are those of ViT-B/32.

    Attributes:
        d_projection: The width of the embeddings.
        eos_token: A text is read at the first of these, or with 2 at its highest token, as in
            transformers. By default, at its last token that is no padding.
    """

    max_positions: PositiveInt = 77
    patch_size: tuple[PositiveInt, PositiveInt] = (32, 32)
    vision: ClipVisionConfig = ClipVisionConfig()
    text: ClipTextConfig = ClipTextConfig()
    d_projection: PositiveInt = 512
    eos_token: NonNegativeInt | None = None

    def init(self, key: Array) -> Clip:
        """Return a `Clip`, with weights drawn from `key`, and a temperature of 0.07."""
        keys = keys_from(key)
        towers = self._vision_tower(keys, has_class_token=True), self._text_tower(keys)
        image_head, text_head = (
            normal_linear(next(keys), each.d_model, self.d_projection, bias=False)
            for each in (self.vision, self.text)
        )
        scale = Param(-jnp.log(jnp.float32(0.07)))
        return Clip(*towers, image_head, text_head, scale, None, self)


@register_family
class ClipFamily(DualEncoderFamily):
    """CLIP, for pairs of an image and a text."""

    model_type, config_class, architectures = "clip", ClipConfig, {"CLIPModel": "contrastive"}
    fields = {"projection_dim": "d_projection"}
    defaults = {
        "projection_dim": 512,
        "vision_config": {"num_channels": 3, "image_size": 224, "patch_size": 32},
        "text_config": {"vocab_size": 49408, "max_position_embeddings": 77, "eos_token_id": 49407},
    }
    weights = {
        **DualEncoderFamily.weights,
        "vision.embedding.class_token": "vision_model.embeddings.class_embedding",
        "vision.input_norm": "vision_model.pre_layrnorm",
        "image_head": "visual_projection",
        "text_head": "text_projection",
    }
    _aliases = {f"{x}_config_dict": f"{x}_config" for x in ("vision", "text")}

    def read_config(self, fields: Fields, head: str) -> Fields:
        fields = fields | {y: fields[x] for x, y in self._aliases.items() if fields.get(x)}
        eos = self.table(fields, "text")["eos_token_id"]
        return super().read_config(fields, head) | {"eos_token": eos}

    def write_config(self, config: Any) -> Fields:
        if config.eos_token is None:
            raise InputError("transformers reads a text at its eos_token_id, so set eos_token.")
        fields = super().write_config(config)
        return fields | {"text_config": fields["text_config"] | {"eos_token_id": config.eos_token}}

    def _field_name(self, option: str, fields: Any) -> str:
        return super()._field_name(option, fields).replace("eos_token", "text_config.eos_token_id")
