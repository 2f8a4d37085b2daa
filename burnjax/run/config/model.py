"""The `[model]` table: its options, its pretrained weights and its frozen parts."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from burnjax import models, nn
from burnjax.core import Config, InputError, Module, Param
from burnjax.data._internal import PretrainedTokenizer
from burnjax.models._internal import Pretrained, find_pretrained
from burnjax.run import memory, plugins
from burnjax.run.config.data.base import DataRequirements, PreparedData
from burnjax.run.config.fine_tuning import (
    PRETRAINED_KINDS,
    PretrainedOptions,
    adapted,
    head_of,
    kind_of,
    unfrozen,
)
from burnjax.run.config.kinds import SmallBert, SmallGpt, SmallLlama, SmallVit
from burnjax.run.config.types import Toml
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tasks import TOKENS_WITH_A_TARGET

_FOR_IMAGES = (models.ConvNetConfig, models.ResNetConfig, models.MobileNetConfig, SmallVit)
_FIXED_BY_WEIGHTS = {
    "resnet": ("depth", "width", "stem"),
    "gpt": ("vocab_size", "max_length", "d_model", "d_ff", "n_heads", "n_layers"),
}
# The other kinds take all their options from the pretrained model, and only these may change.
_FREE = ("dropout", "labels", "pad_token", "stop_tokens")


@dataclasses.dataclass(frozen=True)
class ModelSection:
    name: str
    kind: type[Config] | None  # None for a function of the user's.
    options: Toml  # May lack the sizes that the data decides.
    start: PretrainedOptions

    def requirements(self, seed: int, stored: Preprocessing | None = None) -> DataRequirements:
        maker: Any = self.kind or plugins.load_function("model.kind", self.name)
        names = getattr(maker, "model_fields", None) or inspect.signature(maker).parameters
        source, head = self._pretrained, self.options.get("head", "causal_lm")
        return DataRequirements(
            seed,
            images=self.kind in _FOR_IMAGES,
            tokens="vocab_size" in names,
            predicts_tokens=self.kind in (SmallGpt, SmallLlama) and head == "causal_lm",
            max_length=self.options.get("max_length"),
            tokenizer=_tokenizer_of(source, pads=self.name != "gpt")
            if source and "vocab_size" in names
            else None,
            image_shape=source.config("none").input_shape
            if source and self.name == "vit"
            else None,
            stored=stored,
        )

    def normalized(self, prepared: PreparedData) -> PreparedData:
        """Normalize the images of a pretrained model as it was trained, not by their own mean."""
        source, own = self._pretrained, prepared.preprocessing
        if source is None or self.kind not in _FOR_IMAGES or own.mean is None:
            return prepared
        if prepared.max_pixel is None:
            note = (
                "The pixels do not lie within 0 to 1 or 0 to 255, so they are normalized by their "
                f"own mean and standard deviation, and not as {self.start.pretrained} was trained."
            )
            return dataclasses.replace(prepared, notes=[*prepared.notes, note])
        mean, std = (prepared.max_pixel * np.array(x) for x in source.pixel_mean_and_std())
        if len(mean) != own.input_shape[0]:  # As the stem is, in `_with_new_ends`.
            mean, std = mean.mean(keepdims=True), std.mean(keepdims=True)
        scaling = own.replace(mean=tuple(mean.tolist()), std=tuple(std.tolist()), per_channel=True)
        return dataclasses.replace(prepared, preprocessing=scaling)

    def resolved(self, preprocessing: Preprocessing) -> Toml:
        if self.kind is None:
            return self.options
        return self._config(self.kind, preprocessing).model_dump(mode="json", exclude_none=True)

    def _config(self, kind: type[Config], preprocessing: Preprocessing) -> Config:
        """Complete the options with what the data and the pretrained weights decide."""
        self._check_fits(preprocessing)
        sizes = {name: x for name, x in _sizes(preprocessing).items() if name in kind.model_fields}
        usual: Toml = {}
        if kind in (SmallBert, SmallLlama):
            sizes = {name: x for name, x in sizes.items() if x is not None}
            if "d_output" in sizes:
                usual["head"] = "sequence_classification"
            if "pad_token" in sizes and kind is SmallBert:
                usual["masks_pad_token"] = True
        own, fixed = self._pretrained_options()
        config = kind.from_dict(own | usual | sizes | fixed | self.options)
        for decider, needed in ((self.start.pretrained, fixed), ("the data", sizes)):
            for name, value in needed.items():
                given = getattr(config, name)
                may_exceed = needed is sizes and name in ("vocab_size", "max_length")
                if given < value if may_exceed else given != value:
                    if needed is sizes and name in fixed:
                        raise InputError(
                            f"{self.start.pretrained} has {name}={given}, "
                            f"but the data needs {value}."
                        )
                    raise InputError(
                        f"model.{name} is {given}, but {decider} needs {value}. "
                        "Leave it out, and it is filled in."
                    )
        return config

    def _pretrained_options(self) -> tuple[Toml, Toml]:
        """Return the options that the pretrained model suggests, and those that it decides."""
        if (source := self._pretrained) is None:
            return {}, {}
        if self.name in _FIXED_BY_WEIGHTS:
            config = source.config(next(iter(source.family.architectures.values())))
            return {}, {name: getattr(config, name) for name in _FIXED_BY_WEIGHTS[self.name]}
        own = {name: x for name, x in source.config("none") if name not in ("head", "d_output")}
        return own, {name: x for name, x in own.items() if not name.endswith(_FREE)}

    def _check_fits(self, preprocessing: Preprocessing) -> None:
        task = preprocessing.task
        has_own_tokens = task.has_targets and "vocab_size" in self.options
        found = TOKENS_WITH_A_TARGET if has_own_tokens else task.fitting_models(preprocessing)
        if found is None:
            return
        what, fitting = found
        if self.name not in fitting:
            raise InputError(
                f"model.kind is {self.name!r}, but the data is {what}, which needs "
                f"{' or '.join(fitting)}."
            )

    def blank(self, preprocessing: Preprocessing, key: jax.Array) -> Module:
        """Return the model with new weights."""
        if self.kind is not None:
            made: Any = self._config(self.kind, preprocessing)
        else:
            made = plugins.call(
                "model.kind", self.name, self.options, {"key": key, **_sizes(preprocessing)}
            )
        model = made.init(key) if isinstance(made, Config) and hasattr(made, "init") else made
        if not isinstance(model, Module):
            raise InputError(f"{self.name} returned {made!r:.60}, but expected a burnjax.Module.")
        return model

    def to_load_into(self, preprocessing: Preprocessing, key: jax.Array) -> Module:
        """Return the structure of the trained model, which needs no pretrained files."""
        own = dataclasses.replace(self, start=self.start.replace(pretrained=None))
        if self.kind is None:  # It may hold constants, which no record does.
            return own.blank(preprocessing, key)
        shapes: Module = jax.eval_shape(
            lambda: own._adapted(own.blank(preprocessing, key), preprocessing, key)
        )
        return shapes

    def build(self, preprocessing: Preprocessing, key: jax.Array) -> Module:
        if (source := self._pretrained) is None or self.kind is None:
            if self.kind is not None:  # A user's function may need real arrays.
                memory.check_fits(jax.eval_shape(lambda: self.blank(preprocessing, key)))
            model = self.blank(preprocessing, key)
        elif self.name == "resnet":
            model = _with_new_ends(source.load(source.config()), self.resolved(preprocessing), key)
        else:
            config: Any = self._config(self.kind, preprocessing)
            model = source.load(config, key=key if getattr(config, "d_output", None) else None)
        return self._frozen(self._adapted(model, preprocessing, key))

    def _adapted(self, model: Module, preprocessing: Preprocessing, key: jax.Array) -> Module:
        return adapted(model, self.start, preprocessing.task.has_targets, key)

    @functools.cached_property  # Finding it asks the Hub.
    def _pretrained(self) -> Pretrained | None:
        if self.start.pretrained is None:
            return None
        if self.name not in PRETRAINED_KINDS:
            raise InputError(
                f"model.pretrained needs model.kind to be {' or '.join(PRETRAINED_KINDS)}. Leave "
                "the kind out, and it is filled in."
            )
        source = find_pretrained(self.start.pretrained)
        if kind_of(source) != self.name:
            raise InputError(f"model.pretrained is {self.start.pretrained!r}, but no {self.name}.")
        return source

    def _frozen(self, model: Module) -> Module:
        freeze = self.start.freeze
        try:
            if freeze is True:
                return unfrozen(model.no_grad(), head_of(model))
            for pattern in [freeze] if isinstance(freeze, str) else freeze or ():
                model = model.no_grad(pattern)
        except ValueError as error:
            raise InputError(f"model.freeze: {error}") from None
        if not model.params():
            raise InputError(f"model.freeze is {freeze!r}, which leaves nothing to train.")
        return model


def _tokenizer_of(source: Pretrained, pads: bool) -> PretrainedTokenizer:
    """A decoder without a pad token pads with its stop token."""
    if not pads:
        return PretrainedTokenizer(source.tokenizer())
    pad = source.pad_token()
    return PretrainedTokenizer(
        source.tokenizer(), next(iter(source.stop_tokens()), None) if pad is None else pad
    )


def _sizes(preprocessing: Preprocessing) -> Toml:
    """The options of a model that the data decides."""
    d_output = preprocessing.task.d_output(preprocessing)
    sizes: Toml = {} if d_output is None else {"d_output": d_output}
    if preprocessing.vocab_size is not None:
        tokens = {"vocab_size": preprocessing.vocab_size, "pad_token": preprocessing.pad_token}
        return sizes | tokens | {"max_length": preprocessing.input_shape[0]}
    return sizes | ({"input_shape": preprocessing.input_shape} if preprocessing.input_shape else {})


def _with_new_ends(model: Any, options: Toml, key: jax.Array) -> Module:
    """Give a pretrained ResNet a new head, and a stem for the data's channels."""
    conv, channels = model.stem.conv, options["input_shape"][0]
    if channels != conv.weight.value.shape[1]:
        # A grey image then gives what it would as three equal colours.
        grey = conv.weight.value.sum(1, keepdims=True) / channels
        conv = conv.replace(weight=Param(jnp.repeat(grey, channels, 1)))
    head = nn.LinearConfig(model.head.d_input, options["d_output"]).init(key)
    changed: Module = model.replace(stem=model.stem.replace(conv=conv), head=head)
    return changed
