"""The `[model]` table: its options, its pretrained weights and its frozen parts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from burnjax import models, nn
from burnjax.core import Config, InputError, Module, Param
from burnjax.core.tree import Flat
from burnjax.models.pretrained import Pretrained, find_pretrained
from burnjax.run.reading import Table


class Start(Config):
    """The keys that every kind of model has. `freeze = true` freezes all but the head."""

    pretrained: str | None = None
    freeze: bool | str | tuple[str, ...] = False


@dataclasses.dataclass(frozen=True)
class ModelSection:
    kind: type[Config]
    options: Table  # Lacks the sizes that the data decides.
    start: Start

    def config(self, **sizes: Any) -> Any:
        """Complete the model's config with what the data and the pretrained weights decide."""
        decided = {name: ("the data", size) for name, size in sizes.items()}
        if source := self._pretrained:
            fixed = ("depth", "width", "stem")
            decided |= {
                name: (str(self.start.pretrained), getattr(source.config, name)) for name in fixed
            }
        config = self.kind.from_dict(
            {name: each[1] for name, each in decided.items()} | self.options
        )
        for name, (decider, value) in decided.items():
            if getattr(config, name) != value:
                raise InputError(
                    f"model.{name} is {self.options[name]}, but {decider} needs {value}. "
                    "Leave it out, and it is filled in."
                )
        return config

    def build(self, config: Any, key: jax.Array) -> Module:
        source = self._pretrained
        model = config.init(key) if source is None else _with_new_ends(source.load(), config, key)
        return self._frozen(model)

    @functools.cached_property  # Finding it asks the Hub.
    def _pretrained(self) -> Pretrained | None:
        if self.start.pretrained is None:
            return None
        if self.kind is not models.ResNetConfig:
            raise InputError("model.pretrained needs model.kind to be resnet.")
        source = find_pretrained(self.start.pretrained)
        if not isinstance(source.config, models.ResNetConfig):
            raise InputError(f"model.pretrained is {self.start.pretrained!r}, which is no ResNet.")
        return source

    def _frozen(self, model: Module) -> Module:
        freeze = self.start.freeze
        try:
            if freeze is True:
                head = Flat(model).boxes()[-1].id.partition(".")[0]
                return model.no_grad().require_grad(f"{head}.*")
            for pattern in [freeze] if isinstance(freeze, str) else freeze or ():
                model = model.no_grad(pattern)
        except ValueError as error:
            raise InputError(f"model.freeze: {error}") from None
        if not model.params():
            raise InputError(f"model.freeze is {freeze!r}, which leaves nothing to train.")
        return model


def _with_new_ends(model: Any, config: models.ResNetConfig, key: jax.Array) -> Module:
    """Give a pretrained ResNet a new head, and a stem for the data's channels."""
    conv, channels = model.stem.conv, config.input_shape[0]
    if channels != conv.weight.value.shape[1]:
        # A grey image then gives what it would as three equal colours.
        grey = conv.weight.value.sum(1, keepdims=True) / channels
        conv = conv.replace(weight=Param(jnp.repeat(grey, channels, 1)))
    head = nn.LinearConfig(model.head.d_input, config.d_output).init(key)
    changed: Module = model.replace(stem=model.stem.replace(conv=conv), head=head)
    return changed
