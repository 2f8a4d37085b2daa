"""ResNet. The stride is on the 3x3 convolution, as in torchvision."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveInt

from burnjax import nn, ops
from burnjax._utils.hub_files import Files
from burnjax.core import InputError, Module, Param
from burnjax.core.param import shape_of
from burnjax.models.family import Family, Fields, register_family
from burnjax.models.layers import ConvNorm, ImageModelConfig, conv_norm, global_average, keys_from
from burnjax.models.origin import PretrainedModel
from burnjax.models.rematerialization import recomputing_activations

_BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


class ResidualBlock(Module):
    layers: list[ConvNorm]
    shortcut: ConvNorm | None

    def forward(self, x: Array) -> Array:
        def residual(x: Array) -> Array:
            y = self.layers[0](x)
            for layer in self.layers[1:]:
                y = layer(ops.relu(y))
            return y

        y = recomputing_activations(residual, x) if self.training else residual(x)
        return ops.relu(ops.add(y, x if self.shortcut is None else self.shortcut(x)))


class ResNet(PretrainedModel):
    """A residual network from `[batch, channels, height, width]` to `[batch, d_output]`.

    It ends in global average pooling, and so takes images of any size.

    Attributes:
        stem: The first convolution and its BatchNorm.
        pool: The max pooling of the `"imagenet"` stem, or None.
        stages: Four lists of residual blocks. Each but the first halves the image's sides.
        head: The linear classifier.

    >>> shapes = jax.eval_shape(models.ResNetConfig().init, key)  # Draws no weights.
    >>> shapes.num_params()
    11689512
    """

    stem: ConvNorm
    pool: nn.MaxPool2d | None
    stages: list[list[ResidualBlock]]
    head: nn.Linear

    def features(self, x: Array) -> Array:
        """Return the pooled `[batch, features]` that the head reads."""
        x = self.stem(x)
        x = ops.relu(x if self.pool is None else self.pool(x))
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return global_average(x)

    def forward(self, x: Array) -> Array:
        return self.head(self.features(x))


class ResNetConfig(ImageModelConfig):
    """ResNet-18, ResNet-34 or ResNet-50. The defaults are for ImageNet.

    Attributes:
        stem: `"imagenet"` starts by dividing the image's sides by four, and `"small"` keeps them.
            By default, `"small"` if a side of `input_shape` is under 64.
        depth: 18 or 34 layers in basic blocks, or 50 in bottleneck blocks.
        width: The number of channels in the first stage. It doubles in each of the other three.
    """

    depth: Literal[18, 34, 50] = 18
    width: PositiveInt = 64

    def init(self, key: Array) -> ResNet:
        """Return a `ResNet`, with weights drawn from `key`."""
        keys, channels = keys_from(key), self.width
        if self._has_small_stem:
            stem, pool = conv_norm(next(keys), self.input_shape[0], channels, 3), None
        else:
            stem = conv_norm(next(keys), self.input_shape[0], channels, 7, stride=2)
            pool = nn.MaxPool2dConfig((3, 3), strides=(2, 2), padding=1).init()
        stages = []
        for level, count in enumerate(_BLOCKS_PER_STAGE[self.depth]):
            width, stage = self.width * 2**level, []
            for stride in [2 if level else 1, *[1] * (count - 1)]:
                block, channels = self._block(keys, channels, width, stride)
                stage.append(block)
            stages.append(stage)
        return ResNet(stem, pool, stages, nn.LinearConfig(channels, self.d_output).init(next(keys)))

    def _block(
        self, keys: Iterator[Array], inputs: int, width: int, stride: int
    ) -> tuple[ResidualBlock, int]:
        if self.depth < 50:
            outputs, shapes = width, [(inputs, width, 3, stride), (width, width, 3, 1)]
        else:
            outputs = 4 * width
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        layers = [conv_norm(next(keys), *shape) for shape in shapes]
        keeps_shape = (inputs, stride) == (outputs, 1)
        shortcut = None if keeps_shape else conv_norm(next(keys), inputs, outputs, 1, stride)
        return ResidualBlock(layers, shortcut), outputs


@register_family
class ResNetFamily(Family):
    """ResNet-18, ResNet-34 or ResNet-50."""

    model_type, config_class, prefix = "resnet", ResNetConfig, "resnet."
    architectures = {"ResNetForImageClassification": "image_classification"}
    defaults = {"num_channels": 3, "layer_type": "bottleneck"}
    fixed = {
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }
    weights = {
        f"{ours}.{part}": f"{theirs}.{name}"
        for ours, theirs in {
            "stem": "embedder.embedder",
            "stages.{}.{}.layers.{}": "encoder.stages.{}.layers.{}.layer.{}",
            "stages.{}.{}.shortcut": "encoder.stages.{}.layers.{}.shortcut",
        }.items()
        for part, name in (("conv", "convolution"), ("norm", "normalization"))
    }
    head_weights = {"image_classification": {"head": "classifier.1"}}
    reset_options, learning_rate = ("d_output", "input_shape"), 3e-4

    def read_config(self, fields: Fields, head: str) -> Fields:
        width = fields["embedding_size"]
        for depth in _BLOCKS_PER_STAGE:
            if all(fields[name] == x for name, x in _stages(depth, width).items()):
                shape = (fields["num_channels"], 224, 224)
                return {"depth": depth, "width": width, "stem": "imagenet", "input_shape": shape}
        given = ", ".join(f"{name}={fields[name]!r}" for name in _stages(18, width))
        raise InputError(f"it has {given}, but expected those of ResNet-18, 34 or 50.")

    def write_config(self, config: Any) -> Fields:
        sizes = {"num_channels": config.input_shape[0], "embedding_size": config.width}
        return sizes | _stages(config.depth, config.width)

    def initial_model(
        self, load: Callable[..., Module], pretrained: Any, config: Any, key: Array
    ) -> Module:
        """Give the pretrained model a new head, and a stem for the data's channels."""
        ends = {"input_shape": pretrained.input_shape, "d_output": pretrained.d_output}
        model: Any = load(config.replace(**ends))
        conv, channels = model.stem.conv, config.input_shape[0]
        if channels != pretrained.input_shape[0]:
            # A grey image then gives what it would as three equal colours.
            grey = conv.weight.value.sum(1, keepdims=True) / channels
            conv = conv.replace(weight=Param(jnp.repeat(grey, channels, 1)))
        head = nn.LinearConfig(model.head.d_input, config.d_output).init(key)
        changed: Module = model.replace(stem=model.stem.replace(conv=conv), head=head)
        return changed

    def _config_of(self, model: Module) -> Any:
        if not isinstance(model, ResNet):
            return None
        width, channels, *_ = shape_of(model.stem.conv.weight)
        is_basic = len(model.stages[0][0].layers) == 2
        depth: Any = (18 if len(model.stages[0]) == 2 else 34) if is_basic else 50
        shape, classes = (channels, 224, 224), model.head.d_output
        return ResNetConfig(input_shape=shape, d_output=classes, depth=depth, width=width)


def _stages(depth: int, width: int) -> Fields:
    return {
        "layer_type": "basic" if depth < 50 else "bottleneck",
        "depths": list(_BLOCKS_PER_STAGE[depth]),
        "hidden_sizes": [(width if depth < 50 else 4 * width) << level for level in range(4)],
    }


_TIMM_OPTIONS = {
    "act_layer": "relu",
    "drop_block_rate": 0,
    "drop_path_rate": 0,
    "drop_rate": 0,
    "global_pool": "avg",
    "output_stride": 32,
}


def _timm_weights() -> Iterator[tuple[str, str]]:
    """timm counts stages and layers from 1."""
    yield from {"stem.conv": "conv1", "stem.norm": "bn1", "head": "fc"}.items()
    for stage in range(4):
        ours, theirs = f"stages.{stage}.{{}}", f"layer{stage + 1}.{{}}"
        yield f"{ours}.shortcut.conv", f"{theirs}.downsample.0"
        yield f"{ours}.shortcut.norm", f"{theirs}.downsample.1"
        for layer in range(3):
            yield f"{ours}.layers.{layer}.conv", f"{theirs}.conv{layer + 1}"
            yield f"{ours}.layers.{layer}.norm", f"{theirs}.bn{layer + 1}"


@register_family
class TimmFamily(Family):
    """timm's ResNets."""

    model_type, kind, config_class = "timm", "resnet", ResNetConfig
    architectures = {"TimmWrapperForImageClassification": "image_classification"}
    weights = dict(_timm_weights())

    def read_config(self, fields: Fields, head: str) -> Fields:
        if (name := fields["architecture"]) not in ("resnet18", "resnet34", "resnet50"):
            raise InputError(f"it is timm's {name!r}, but expected resnet18, resnet34 or resnet50.")
        shape = fields.get("pretrained_cfg", {}).get("input_size", (3, 224, 224))
        options = {
            "global_pool": fields.get("global_pool", "avg"),
            **(fields.get("model_args") or {}),
        }
        if not (isinstance(shape, list | tuple) and len(shape) == 3):
            raise InputError(f"its input_size is {shape!r}, but expected three sizes.")
        known = _TIMM_OPTIONS | {"in_chans": shape[0], "num_classes": fields["num_classes"]}
        self._check_fixed(options, known)
        for option in options.keys() - known.keys():
            raise InputError(f"it has {option}={options[option]!r}, but ResNet has no such option.")
        sizes = {"input_shape": shape, "d_output": fields["num_classes"]}
        return {"depth": int(name[-2:]), "stem": "imagenet", **sizes}

    def write_config(self, config: Any) -> Fields:
        return {"architecture": f"resnet{config.depth}", "num_classes": config.d_output}

    def _label_fields(self, labels: Sequence[str]) -> Fields:
        return {"label_names": list(labels)}

    def _config_of(self, model: Module) -> Any:
        """Only a model that came in timm's form is saved in it."""
        return None

    def _pixel_scaling(self, files: Files, fields: Fields) -> tuple[Any, Any]:
        given = fields.get("pretrained_cfg", {})
        return given.get("mean", self._pixel_mean), given.get("std", self._pixel_std)
