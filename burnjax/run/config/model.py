"""The `[model]` table: its options, its pretrained weights and its frozen parts."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from burnjax import models, nn, train
from burnjax.core import Config, InputError, Module
from burnjax.models._internal import Origin, Pretrained, find_pretrained, origin_of, with_origin
from burnjax.run import memory, plugins
from burnjax.run.config.data.base import DataRequirements, PreparedData
from burnjax.run.config.fine_tuning import PretrainedOptions, adapted, head_of, unfrozen
from burnjax.run.config.kinds import ModelKind, kind_of, model_kinds
from burnjax.run.config.types import Toml, dump
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tasks import task_of
from burnjax.train._internal import host

_MAY_EXCEED_THE_DATA = ("vocab_size", "max_length")


@dataclasses.dataclass(frozen=True)
class ModelSection:
    name: str
    kind: ModelKind | None  # None for a function of the user's.
    options: Toml  # May lack the sizes that the data decides.
    start: PretrainedOptions

    @property
    def _family(self) -> models.Family | None:
        return self.kind.family if self.kind else None

    def _has_head(self, head: str) -> bool:
        return self.kind is not None and head in self.kind.heads

    def requirements(self, seed: int, stored: Preprocessing | None = None) -> DataRequirements:
        maker: Any = (
            self.kind.schema if self.kind else plugins.load_function("model.kind", self.name)
        )
        names = getattr(maker, "model_fields", None) or inspect.signature(maker).parameters
        source, head = self._pretrained, self.options.get("head", "causal_lm")
        tokenizer, fixed = None, self._pretrained_options()[1]
        if source and "vocab_size" in names:
            tokenizer = stored.text_tokenizer if stored and stored.tokenizer else source.tokenizer()
        return DataRequirements(
            seed,
            images=self._has_head("image_classification"),
            tokens="vocab_size" in names,
            predicts_tokens=self._has_head("causal_lm") and head == "causal_lm",
            max_length=self.options.get("max_length"),
            tokenizer=tokenizer,
            image_shape=fixed.get("input_shape"),
            context=fixed.get("max_positions") or fixed.get("max_length"),
            stored=stored,
            pretrained=source,
        )

    def normalized(self, prepared: PreparedData) -> PreparedData:
        """Normalize the images of a pretrained model as it was trained, not by their own mean."""
        source, own = self._pretrained, prepared.preprocessing
        if source is None or not self._has_head("image_classification") or own.mean is None:
            return prepared
        if prepared.max_pixel is None:
            note = (
                "The pixels span neither 0 to 1 nor 0 to 255, so they are normalized by their "
                f"own mean and standard deviation, and not as {self.start.pretrained} was trained."
            )
            return dataclasses.replace(prepared, notes=[*prepared.notes, note])
        mean, std = (prepared.max_pixel * np.array(x) for x in source.pixel_mean_and_std())
        if len(mean) != own.input_shape[0]:  # Grey images get the colours' mean.
            mean, std = mean.mean(keepdims=True), std.mean(keepdims=True)
        scaling = own.replace(mean=tuple(mean.tolist()), std=tuple(std.tolist()), per_channel=True)
        return dataclasses.replace(prepared, preprocessing=scaling)

    def max_tokens(self, preprocessing: Preprocessing) -> int | None:
        """Return the model's limit on a text's length, unless that is the run's to choose."""
        if self.kind is None or (family := self._family) is None:
            return None
        table = self._table(self.kind, preprocessing)
        limit = family.max_length(table) or self._pretrained_options()[1].get("max_length")
        return limit or getattr(table, "max_positions", None)

    def resolved(self, preprocessing: Preprocessing) -> Toml:
        """Return the whole table, but for its kind."""
        start = self.start.model_dump(mode="json", exclude_defaults=True)
        if self.kind is None:
            return self.options | start
        table, fields = self._table(self.kind, preprocessing), self.kind.schema.model_fields
        # Without its pretrained files, the run would otherwise get these options' defaults.
        unset = [name for name, x in table if x is None and fields[name].default is not None]
        if self._family is not None and unset:
            start["unset"] = unset
        if (source := self._pretrained) and source.commit:
            start["revision"] = source.commit
        return dump(table) | start

    def _table(self, kind: ModelKind, preprocessing: Preprocessing) -> Config:
        """Complete the options with what the data and the pretrained weights decide."""
        free, fixed = self._pretrained_options()
        needed, suggested = self._data_options(kind, preprocessing)
        head = self._head_option(kind, preprocessing).get("head", "")
        if fixed.get("tie_embeddings") and head.endswith("_lm"):
            source: Any = self._pretrained
            fixed["tie_embeddings"] = source.fitted(source.config(head)).tie_embeddings
        if "max_length" in fixed and issubclass(kind.config_class, models.GptConfig):
            is_lower = 0 < self.options.get("max_length", 0) < fixed["max_length"]
            if is_lower or "max_positions" in self.options:  # It keeps all its positions.
                fixed["max_positions"] = fixed.pop("max_length")
        defaults = {**free, **suggested, **needed, **fixed}  # Each outranks those before it.
        given = dict.fromkeys(self.start.unset) | self.options
        table = kind.schema.from_dict(defaults | given)
        for name, value in fixed.items():
            if getattr(table, name) != value:
                raise _conflict(name, getattr(table, name), self.start.pretrained, value)
        for name, value in needed.items():
            own = getattr(table, name)
            if own == value or (name in _MAY_EXCEED_THE_DATA and (own or 0) > value):
                continue
            if name in fixed:
                raise InputError(
                    f"{self.start.pretrained} has {name}={own}, but the data needs {value}."
                )
            raise _conflict(name, own, "the data", value)
        limit = _gpt_positions(table) or (kind.family.max_length(table) if kind.family else None)
        if limit is not None and (length := getattr(table, "max_length", None) or 0) > limit:
            raise InputError(
                f"model.max_length is {length}, but the model has positions for {limit} tokens. "
                "Lower it."
            )
        return table

    def _config(self, kind: ModelKind, preprocessing: Preprocessing) -> Config:
        """Return the model's own config, without the keys that only a run has."""
        table, cls = self._table(kind, preprocessing), kind.config_class
        options = {name: getattr(table, name) for name in cls.model_fields}
        if positions := _gpt_positions(table):
            options["max_length"] = positions
        return cls.from_dict(options)

    def _data_options(self, kind: ModelKind, preprocessing: Preprocessing) -> tuple[Toml, Toml]:
        """Return the options that the data decides, and those that it suggests."""
        needed, suggested = _sizes(preprocessing), self._head_option(kind, preprocessing)
        if kind.family and (pad_token := needed.pop("pad_token", None)) is not None:
            needed["pad_token"] = pad_token
            suggested |= kind.family.padding_options(pad_token)
        if suggested.get("head") == "none" and self._pretrained and "pooling" not in self.options:
            suggested["pooling"] = self._pretrained.pooling()
        fields = kind.schema.model_fields
        return _among(needed, fields), _among(suggested, fields)

    def _head_option(self, kind: ModelKind, preprocessing: Preprocessing) -> Toml:
        """Choose the head that fits the data, or refuse a model that has none."""
        are_tokens = preprocessing.vocab_size is not None or "vocab_size" in self.options
        if (fit := task_of(preprocessing).fitting_heads(are_tokens)) is None:
            return {}
        what, heads = fit
        if head := next((x for x in heads if x in kind.heads), None):
            return {"head": head}
        fitting = [name for name, other in model_kinds().items() if {*heads} & {*other.heads}]
        raise InputError(
            f"model.kind is {self.name!r}, but the data is {what}, which needs "
            f"{' or '.join(sorted(fitting))}."
        )

    def _pretrained_options(self) -> tuple[Toml, Toml]:
        """Return the options that the pretrained model suggests, and those that it decides."""
        if (source := self._pretrained) is None or (family := self._family) is None:
            return {}, {}
        own = {name: x for name, x in _config_of(source) if name not in family.reset_options}
        free = _among(own, family.free_options)
        return free, {name: x for name, x in own.items() if name not in free}

    def blank(self, preprocessing: Preprocessing, key: jax.Array) -> Module:
        """Return the model with new weights."""
        if self.kind is not None:
            made: Any = self._config(self.kind, preprocessing)
        else:
            offered = {"key": key, **_sizes(preprocessing)}
            made = plugins.call("model.kind", self.name, self.options, offered)
        model = made.init(key) if isinstance(made, Config) and hasattr(made, "init") else made
        if not isinstance(model, Module):
            raise InputError(f"{self.name} returned {made!r:.60}, but expected a burnjax.Module.")
        return model

    def to_load_into(self, preprocessing: Preprocessing, key: jax.Array) -> Module:
        """Return the structure of the trained model, which needs no pretrained files."""
        own = dataclasses.replace(self, start=self.start.replace(pretrained=None))
        if self.kind is None:  # It may hold constants, which an older record does not.
            return own.blank(preprocessing, key)
        shapes: Module = jax.eval_shape(
            lambda: own._adapted(own.blank(preprocessing, key), preprocessing, key)
        )
        return shapes

    def build(
        self, preprocessing: Preprocessing, key: jax.Array, mesh: Mesh | None = None
    ) -> Module:
        """With a mesh, what cannot be made shard by shard is made on the host."""
        with contextlib.nullcontext() if mesh is None else jax.default_device(host()):
            model = self._adapted(self._initial(preprocessing, key, mesh), preprocessing, key)
        return self._frozen(
            model if mesh is None or self.kind is None else train.shard(model, mesh)
        )

    def _initial(self, preprocessing: Preprocessing, key: jax.Array, mesh: Mesh | None) -> Module:
        source, kind = self._pretrained, self.kind
        init = functools.partial(self.blank, preprocessing)
        if kind is None:  # A user's function may need real arrays.
            return init(key)
        memory.check_fits(jax.eval_shape(init, key), mesh=mesh)
        if source and kind.family:
            config = self._config(kind, preprocessing)
            return _initial_model(source.on(mesh), kind.family, config, preprocessing, key)
        # jit may round otherwise, and a resume needs the very bits of a base under adapters.
        if mesh is None or self.start.lora is not None:
            return init(key)
        return train.init_sharded(init, key, mesh)

    def _adapted(self, model: Module, preprocessing: Preprocessing, key: jax.Array) -> Module:
        if self.start.lora is None and self.start.quantize is None:
            return model
        return adapted(model, self.start, head_of(model, self._family), preprocessing, key)

    @functools.cached_property  # Finding it asks the Hub.
    def _pretrained(self) -> Pretrained | None:
        if self.start.pretrained is None:
            return None
        if self._family is None:
            kinds = [name for name, kind in model_kinds().items() if kind.family]
            raise InputError(
                f"model.pretrained needs model.kind to be {' or '.join(kinds)}. Leave the kind "
                "out, and it is filled in."
            )
        source = find_pretrained(self.start.pretrained, self.start.revision)
        if kind_of(source.family) != self.name:
            raise InputError(f"model.pretrained is {self.start.pretrained!r}, but no {self.name}.")
        return source

    def _frozen(self, model: Module) -> Module:
        freeze = self.start.freeze
        try:
            if freeze is True:
                return unfrozen(model.no_grad(), head_of(model, self._family))
            for pattern in [freeze] if isinstance(freeze, str) else freeze or ():
                model = model.no_grad(pattern)
        except ValueError as error:
            raise InputError(f"model.freeze: {error}") from None
        if not model.params():
            raise InputError(f"model.freeze is {freeze!r}, which leaves nothing to train.")
        return model


def _among(options: Toml, names: Container[str]) -> Toml:
    return {name: x for name, x in options.items() if name in names}


def _gpt_positions(table: Config) -> int | None:
    """A run's key, with which a GPT has more positions than its rows have tokens."""
    return vars(table)["max_positions"] if isinstance(table, models.GptConfig) else None


def _conflict(name: str, given: Any, decider: str | None, needed: Any) -> InputError:
    return InputError(
        f"model.{name} is {given}, but {decider} needs {needed}. Leave it out, and it is filled in."
    )


def _initial_model(
    source: Pretrained,
    family: models.Family,
    config: Any,
    preprocessing: Preprocessing,
    key: jax.Array,
) -> Module:
    """A trained classifier stays if it has the data's classes, in whatever order.

    An adapter is merged, so that it is a part of the reference which DPO and GRPO stay close to.
    """
    head = source.head_for(config, preprocessing.classes, task_of(preprocessing).problem_type)
    model: Any = family.initial_model(source.load, _config_of(source), config, key)
    model = nn.merge_lora(model) if source.adapter else model
    origin = origin_of(model) or Origin()
    model = with_origin(model, origin.replace(new_ids=()))  # The config says what trains.
    if head and model.head.layout == "row":
        head["weight"] = head["weight"].T
    arrays = {f"head.{name}": jnp.asarray(x, jnp.float32) for name, x in head.items()}
    initial: Module = model.with_params(arrays)
    return initial


def _config_of(source: Pretrained) -> Config:
    """Without a head if the family allows that, since the file's own may be one that we lack."""
    heads = list(source.family.architectures.values())
    config: Config = source.config("none" if "none" in heads else heads[0])
    return config


def _sizes(preprocessing: Preprocessing) -> Toml:
    """The options of a model that the data decides."""
    d_output = task_of(preprocessing).d_output()
    sizes: Toml = {} if d_output is None else {"d_output": d_output}
    if preprocessing.vocab_size is not None:
        tokens = {"vocab_size": preprocessing.vocab_size, "pad_token": preprocessing.pad_token}
        return sizes | tokens | {"max_length": preprocessing.input_shape[0]}
    return sizes | ({"input_shape": preprocessing.input_shape} if preprocessing.input_shape else {})
