"""A run's config: checked as a whole before anything happens, and written back in full."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import pydantic

from burnjax.core import Config, InputError
from burnjax.core.config import explain
from burnjax.core.errors import suggest
from burnjax.run import plugins
from burnjax.run.config import schema
from burnjax.run.config.data.base import DataRequirements, DataSection
from burnjax.run.config.data.custom import Custom
from burnjax.run.config.fine_tuning import PretrainedOptions, with_fine_tuning_defaults
from burnjax.run.config.kinds import ModelKind, kind_of, model_kinds, name_of, registered_family
from burnjax.run.config.model import ModelSection
from burnjax.run.config.optimizer import OptimizerSection, ScheduleSection
from burnjax.run.config.schema import DECIDED_BY_DATA, DEFAULT_KINDS, KINDS, SECTIONS
from burnjax.run.config.types import Toml, dump
from burnjax.run.preprocessing import Preprocessing
from burnjax.train import Rollout


@dataclasses.dataclass(frozen=True)
class RunConfig:
    kinds: dict[str, str]
    top: schema.TopLevel
    data: DataSection
    model: ModelSection
    optimizer: OptimizerSection
    schedule: ScheduleSection
    train: schema.Train

    @classmethod
    def from_tables(cls, tables: Toml, source: str, home: Path | None = None) -> Self:
        """Raise an `InputError` that lists every problem, or return the config.

        `home` is where the user's own code is, unless the config says.
        """
        checker = _Checker()
        top = checker.top_level(tables)
        if isinstance(model := tables.get("model"), dict) and _names_family(model):
            checker.raise_problems(source)
            plugins.extend_path(_with_python_path(top, home).python_path or ())
            family = registered_family(model["family"])
            tables = tables | {"model": {"kind": kind_of(family)} | model}
        start, tables = checker.start(with_fine_tuning_defaults(_with_pretraining_defaults(tables)))
        built = {name: checker.section(name, tables.get(name, {})) for name in SECTIONS}
        lr, min_lr = (
            getattr(built["optimizer"], "lr", None),
            getattr(built["schedule"], "min_lr", 0),
        )
        if lr is not None and min_lr > lr:
            checker.problems.append(f"schedule.min_lr is {min_lr}, but optimizer.lr is only {lr}.")
        checker.raise_problems(source)
        options = {key: value for key, value in tables["model"].items() if key != "kind"}
        kind = model_kinds().get(name := checker.kinds["model"])
        if kind is not None:
            start = start.replace(family=_family_to_store(name, kind, start.family))
        built["model"] = ModelSection(name, kind, options, start)
        train = built["train"]
        names = [*checker.kinds.values(), start.family, train.loss, *train.metrics]
        names += [train.reward] if isinstance(train.reward, str) else train.reward or ()
        if any(map(plugins.is_plugin, names)):
            top = _with_python_path(top, home)
            plugins.extend_path(top.python_path or ())
        else:
            top = top.replace(python_path=None)
        return cls(checker.kinds, top, **built)

    def requirements(self, stored: Preprocessing | None) -> DataRequirements:
        samples = self.kinds["data"] == "prompts"
        return dataclasses.replace(
            self.model.requirements(self.top.seed, stored),
            new_tokens=(self.train.max_new_tokens or Rollout.max_new_tokens) if samples else 0,
        )

    def resolved(self, preprocessing: Preprocessing) -> Toml:
        """Return tables that hold every default, and so reproduce the run."""
        options = {
            "data": dump(self.data.resolved(preprocessing)),
            "model": self.model.resolved(preprocessing),
            "optimizer": dump(self.optimizer),
            "schedule": dump(self.schedule),
        }
        tables = {name: {"kind": self.kinds[name]} | table for name, table in options.items()}
        return dump(self.top) | tables | {"train": dump(self.train)}


def _with_pretraining_defaults(tables: Toml) -> Toml:
    data, train = tables.get("data"), tables.get("train", {})
    if isinstance(data, dict) and isinstance(train, dict) and data.get("kind") == "tokens":
        return tables | {"train": {"epochs": 1} | train}
    return tables


def _with_python_path(top: schema.TopLevel, home: Path | None) -> schema.TopLevel:
    if top.python_path is None and home is not None:
        return top.replace(python_path=[str(home.resolve())])
    return top


def _names_family(model: Toml) -> bool:
    """A function of the user's may have an option named `family`."""
    return plugins.is_plugin(model.get("family")) and not plugins.is_plugin(model.get("kind"))


def _family_to_store(name: str, kind: ModelKind, given: str | None) -> str | None:
    """A run names a user's family even if its config did not, so it never opens as another."""
    if given is None:
        return name_of(kind.family)
    if not plugins.is_plugin(given):
        raise InputError(f"model.family is {given!r}, but expected 'package.module:Family'.")
    if (own := kind_of(registered_family(given))) != name:
        raise InputError(f"model.kind is {name!r}, but that of {given} is {own!r}. Leave it out.")
    return given


class _Checker:
    """Builds each part of a config that it can, and collects the problems of the others."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.kinds: dict[str, str] = {}
        self._is_pretrained = False

    def raise_problems(self, source: str) -> None:
        if self.problems:
            raise InputError("\n  ".join([f"The config from {source} is invalid:", *self.problems]))

    def top_level(self, tables: Toml) -> Any:
        options = {key: value for key, value in tables.items() if key not in (*SECTIONS, "sweep")}
        return self._build(schema.TopLevel, options, "", SECTIONS)

    def start(self, tables: Toml) -> tuple[Any, Toml]:
        """Take the keys that every model has out of its table."""
        if not isinstance(table := tables.get("model"), dict):
            return None, tables
        # A function of the user's may have options named like the others.
        keys = (
            ("pretrained", "freeze")
            if plugins.is_plugin(table.get("kind"))
            else PretrainedOptions.model_fields
        )
        self._is_pretrained = "pretrained" in table
        common = {key: table[key] for key in keys if key in table}
        own = {key: value for key, value in table.items() if key not in common}
        return self._build(PretrainedOptions, common, "model.", ()), {**tables, "model": own}

    def section(self, name: str, table: Any) -> Any:
        if not isinstance(table, dict):
            self.problems.append(f"{name} is {table!r:.60}, but it should be a table: [{name}].")
            return None
        if name not in KINDS:
            return self._build(schema.Train, table, f"{name}.", ())
        options = dict(table)
        kind = options.pop("kind", DEFAULT_KINDS.get(name))
        if kind is None:
            given = f", and [{name}] has only {', '.join(options)}" if options else ""
            self.problems.append(f"{name}.kind is required{given}. {suggest('', KINDS[name])}")
        elif name in ("data", "model") and plugins.is_plugin(kind):
            self.kinds[name] = kind
            return self._build(Custom, table, "data.", ()) if name == "data" else None
        elif not isinstance(kind, str) or kind not in KINDS[name]:
            advice = suggest(kind, KINDS[name])
            if name == "model":
                advice += " A family of your own must be registered, or named by model.family."
            self.problems.append(f"{name}.kind cannot be {kind!r}. {advice}")
        else:
            self.kinds[name] = kind
            return self._build(
                KINDS[name][kind],
                options,
                f"{name}.",
                ("kind", *(PretrainedOptions.model_fields if name == "model" else ())),
            )
        return None

    def _build(self, cls: type[Config], options: Toml, prefix: str, others: tuple[str, ...]) -> Any:
        own = {key: x for key, x in options.items() if key in cls.model_fields or cls is Custom}
        for key in options:
            if key not in own:
                advice = _home_of(key, prefix) or suggest(key, [*cls.model_fields, *others])
                self.problems.append(f"{prefix}{key} is not a known key. {advice}")
        try:
            return cls.model_validate(own)
        except pydantic.ValidationError as error:
            is_filled_in = self._is_pretrained and prefix == "model."
            may_lack = cls.model_fields if is_filled_in else DECIDED_BY_DATA
            self.problems += explain(cls, error, prefix, may_lack)
            return None


def _home_of(key: str, prefix: str) -> str | None:
    """Say where a key belongs that is spelt right, but stands under the wrong table or kind."""
    if key in schema.TopLevel.model_fields:
        return f"Put {key} at the top of the file, above the first table."
    if key in schema.Train.model_fields:
        return f"Did you mean 'train.{key}'?"
    for name, kinds in sorted(KINDS.items(), key=lambda item: prefix != f"{item[0]}."):
        if owners := [kind for kind, cls in kinds.items() if key in cls.model_fields]:
            if prefix == f"{name}.":
                return f"It needs {name}.kind to be {' or '.join(owners)}."
            return f"Did you mean '{name}.{key}'?"
    return None
