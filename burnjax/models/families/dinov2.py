"""DINOv2: a ViT with LayerScale, which takes images of any size."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat, PositiveInt

from burnjax import nn, ops
from burnjax.core import InputError, Module, Param
from burnjax.core.config import FractionBelowOne
from burnjax.core.param import uncast
from burnjax.models.families.vit import Vit, VitConfig, VitFamily
from burnjax.models.family import Fields, register_family
from burnjax.models.heads import normal_linear
from burnjax.models.layers import keys_from
from burnjax.models.patches import ResizingPatchEmbedding, patch_embedding, written_shapes


class LayerScale(Module):
    """Scales each feature of a sublayer's output. In training, it drops whole rows' outputs."""

    gamma: Param
    drop_path: nn.Dropout

    def forward(self, x: Array) -> Array:
        x = ops.mul(x, uncast(self.gamma))
        if not self.drop_path.is_active:
            return x
        return ops.mul(x, self.drop_path(jnp.ones_like(x[:, :1, :1])))


class Dinov2(Vit):
    """A DINOv2: a `Vit` whose positions are interpolated to each size of image.

    Its classifier reads the class token and the mean of the patches.

    >>> config = models.Dinov2Config(head="none", d_model=4, d_ff=8, n_heads=2, n_layers=1)
    >>> config.init(key).features(jnp.ones((2, 3, 28, 42))).shape
    (2, 4)
    """

    config: "Dinov2Config"

    def forward(self, images: Array) -> Array:
        if self.head is None:
            return self.features(images)
        x = self.hidden_states(images)
        return self.head(ops.cat([x[:, 0], x[:, 1:].mean(1)], 1))


class Dinov2Config(VitConfig):
    """A DINOv2. The default sizes are those of ViT-B/14.

    Attributes:
        input_shape: `(channels, height, width)`. The sides only give the default `image_size`.
        image_size: The side of the images that the positions are for. By default, the longer one
            of `input_shape`.
        swiglu: Whether the MLP is a SwiGLU, whose hidden size is about two thirds of `d_ff`.
        dropout: The dropout probability on the embeddings.
        drop_path: That of stochastic depth, for each sublayer.
    """

    patch_size: tuple[PositiveInt, PositiveInt] = (14, 14)
    epsilon: PositiveFloat = 1e-6
    image_size: PositiveInt | None = None
    swiglu: bool = False
    drop_path: FractionBelowOne = 0.0

    @property
    def _trained_shape(self) -> tuple[int, int, int]:
        side = self.image_size or max(self.input_shape[1:])
        return self.input_shape[0], side, side

    def init(self, key: Array) -> Dinov2:
        """Return a `Dinov2`, with weights drawn from `key`."""
        keys, width, shape = keys_from(key), self.d_model, self._trained_shape
        head = normal_linear(next(keys), 2 * width, self.d_output) if self.d_output else None
        options = self.patch_size, width, self.dropout, ResizingPatchEmbedding
        embedding = patch_embedding(keys, shape, *options)
        return Dinov2(embedding, self._blocks(keys), self._norm(), head, self)

    def _mlp(self, key: Array) -> Module:
        if not self.swiglu:
            return super()._mlp(key)
        return self._gated_mlp(key, -(-(2 * self.d_ff // 3) // 8) * 8, "silu", bias=True)

    def _block(self, key: Array, number: int) -> nn.TransformerBlock:
        scales = {
            name: LayerScale(Param(jnp.ones(self.d_model, jnp.float32)), nn.Dropout(self.drop_path))
            for name in ("attention_output_norm", "mlp_output_norm")
        }
        return super(VitConfig, self)._block(key, number).replace(**scales)


@register_family
class Dinov2Family(VitFamily):
    """DINOv2, for images."""

    model_type, config_class, prefix = "dinov2", Dinov2Config, "dinov2."
    architectures = {"Dinov2Model": "none", "Dinov2ForImageClassification": "image_classification"}
    fields = {name: x for name, x in VitFamily.fields.items() if x != "d_ff"}
    fields |= {"use_swiglu_ffn": "swiglu", "drop_path_rate": "drop_path"}
    defaults = {**VitFamily.defaults, "patch_size": 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4}
    defaults |= {"use_swiglu_ffn": False, "drop_path_rate": 0.0}
    fixed = {"head_dim": None, "is_causal": False}
    weights = VitFamily.weights | {
        "blocks.{}.attention_norm": "encoder.layer.{}.norm1",
        "blocks.{}.attention_output_norm.gamma": "encoder.layer.{}.layer_scale1.lambda1",
        "blocks.{}.mlp_norm": "encoder.layer.{}.norm2",
        "blocks.{}.mlp.linear_inner": "encoder.layer.{}.mlp.fc1",
        "blocks.{}.mlp.linear_outer": "encoder.layer.{}.mlp.fc2",
        **{f"blocks.{{}}.mlp.{x}": "encoder.layer.{}.mlp.weights_in" for x in ("gate", "up")},
        "blocks.{}.mlp.down": "encoder.layer.{}.mlp.weights_out",
        "blocks.{}.mlp_output_norm.gamma": "encoder.layer.{}.layer_scale2.lambda1",
    }
    free_options = (*VitFamily.free_options, "drop_path")
    reset_options, learning_rate = (*VitFamily.reset_options, "input_shape"), 1e-5
    _pixel_mean, _pixel_std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    _uses_image_processor = True
    _renamed_modules = {k: x for k, x in VitFamily._renamed_modules.items() if "attention" in k}
    _renamed_modules |= {".weights_out.": ".down_proj."}
    _split_modules = ("*.weights_in.*",)

    def read_config(self, fields: Fields, head: str) -> Fields:
        options, ratio = super().read_config(fields, head), fields["mlp_ratio"]
        _, height, width = options["input_shape"]
        if height != width or type(ratio) is not int:
            raise InputError(
                f"it has image_size={fields['image_size']} and mlp_ratio={ratio!r}, but expected "
                "a square and an integer, as transformers does."
            )
        return options | {"d_ff": ratio * options["d_model"], "image_size": height}

    def write_config(self, config: Any) -> Fields:
        ratio, rest = divmod(config.d_ff, config.d_model)
        sizes = written_shapes(config._trained_shape, config.patch_size)
        sizes["mlp_ratio"] = config.d_ff / config.d_model if rest else ratio
        return super().write_config(config) | sizes | {"use_mask_token": False}

    def initial_model(
        self, load: Callable[..., Module], pretrained: Any, config: Any, key: Array
    ) -> Module:
        """For grey images, the patches' projection is summed over its colours."""
        model: Any = load(config.replace(input_shape=pretrained.input_shape), key=key)
        embedding = model.embedding.for_channels(config.input_shape[0])
        changed: Module = model.replace(embedding=embedding, config=config)
        return changed
