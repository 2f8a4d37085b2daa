"""Matching the tensors of a file to the arrays of a model, by name."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from burnjax.core import InputError, Module
from burnjax.core.errors import suggest
from burnjax.core.flatten import FlatModule
from burnjax.core.records import Record, name_problems
from burnjax.nn._internal import has_parametrizations
from burnjax.store.adapters import ADAPTERS, tensor_specs
from burnjax.store.adapters.tensor_spec import TensorSpec

Shape = tuple[int, ...]
Renames = Sequence[tuple[str, Any]]

_MAX_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What `load` matched. Ids are the model's dotted paths, and names the file's after `rename`.

    Attributes:
        loaded: The ids that got values from the file.
        missing: The ids for which the file has no tensor.
        unexpected: The names for which the model has no array.
        wrong_shape: The ids whose tensor has another shape.
        skipped: The ids that `skip` matched.
        problems: A sentence for each that is missing, unexpected or of the wrong shape.
    """

    loaded: tuple[str, ...]
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    wrong_shape: tuple[str, ...]
    skipped: tuple[str, ...]
    problems: tuple[str, ...]

    def __str__(self) -> str:
        more = len(self.problems) - _MAX_SHOWN
        lines = [*self.problems[:_MAX_SHOWN], *([f"And {more} more."] if more > 0 else [])]
        return "\n  ".join([f"{len(self.loaded)} arrays fit.", *lines])


def under(tensors: Record, top_level_key: str | None) -> Record:
    prefix = "" if top_level_key is None else f"{top_level_key}."
    return {x.removeprefix(prefix): tensors[x] for x in tensors if x.startswith(prefix)}


def selected(tensors: Record, top_level_key: str | None, renames: Renames) -> Record:
    """Keep what is under the key, and apply each rename in turn."""
    if top_level_key is not None:
        tops = dict.fromkeys(name.split(".")[0] for name in tensors)
        if not (tensors := under(tensors, top_level_key)):
            raise InputError(
                f"no tensor is under {top_level_key!r}. {suggest(top_level_key, tops)}"
            )
    sources: dict[str, str] = {}
    for old in tensors:
        new = old
        for pair in renames:
            if isinstance(pair, str) or len(pair) != 2:
                raise TypeError(f"rename holds {pair!r}, but expected (regex, replacement) pairs.")
            try:
                new = re.sub(pair[0], pair[1], new)
            except re.error as error:
                raise InputError(f"cannot rename by {pair!r}: {error}.") from None
        if sources.setdefault(new, old) != old:
            raise InputError(f"rename turns both {sources[new]!r} and {old!r} into {new!r}.")
    return {new: tensors[old] for new, old in sources.items()}


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, each) for each in patterns)]


def skipped_ids(model: Module, names: Collection[str], skip: Sequence[str]) -> set[str]:
    """Return the ids to leave as they are, with all those of a tie. `names` are the file's."""
    leaves = FlatModule(model).leaves
    ids = [id for leaf in leaves for id in leaf.ids]
    for pattern in skip:
        if not matching([*ids, *names], [pattern]):
            raise InputError(
                f"skip has {pattern!r}, which matches nothing. {suggest(pattern, ids)}"
            )
    return {id for leaf in leaves if matching(leaf.ids, skip) for id in leaf.ids}


@dataclasses.dataclass(frozen=True)
class Plan:
    layout: str
    specs: list[TensorSpec]  # Those to read.
    report: LoadReport


def make_plan(
    model: Module,
    shapes: dict[str, Shape],
    layout: str | None,
    skip: Sequence[str],
    likely: str | None,
) -> Plan:
    """Without a layout, take the best fit. Only the `likely` one wins a tie that matters."""
    if layout is not None or has_parametrizations(model):
        return _plan(model, shapes, layout or "burn", skip)
    plans = [_plan(model, shapes, each, skip) for each in ADAPTERS]

    def fit(plan: Plan) -> tuple[int, int]:
        return len(plan.report.loaded), -len(plan.report.problems)

    best = max(plans, key=lambda plan: (fit(plan), plan.layout == likely))
    if best.layout == likely:
        return best
    for plan in plans:
        if fit(plan) == fit(best) and plan.specs != best.specs:
            name = next(spec.name for spec in best.specs if spec not in plan.specs)
            raise InputError(
                f"it does not say how its weights are laid out, and {name!r} could be read both "
                f"ways. Pass layout={best.layout!r} or layout={plan.layout!r}."
            )
    return best


def _plan(model: Module, shapes: dict[str, Shape], layout: str, skip: Sequence[str]) -> Plan:
    return plan_with(model, tensor_specs(model, layout, shapes), shapes, layout, skip)


def plan_with(
    model: Module,
    specs: list[TensorSpec],
    shapes: dict[str, Shape],
    layout: str,
    skip: Sequence[str],
) -> Plan:
    leaves = FlatModule(model).variables()
    first_id = {id: leaf.id for leaf in leaves for id in leaf.ids}
    skipped = {leaf.id for leaf in leaves if matching(leaf.ids, skip)}
    wanted = [x for x in specs if not {first_id[id] for id in x.ids} <= skipped]
    fitting = [spec for spec in wanted if shapes.get(spec.name) == spec.shape]
    mismatched = [spec for spec in wanted if shapes.get(spec.name, spec.shape) != spec.shape]
    loaded, wrong = (
        {first_id[id] for x in some for id in x.ids} - skipped for some in (fitting, mismatched)
    )
    name_of = {id: spec.name for spec in specs for id in spec.ids}
    missing = [leaf.id for leaf in leaves if leaf.id not in loaded | wrong | skipped]
    known = {spec.name for spec in specs}
    unexpected = [name for name in shapes if name not in known and not matching([name], skip)]

    problems = [_top_level_hint([name_of[id] for id in missing], unexpected)]
    problems += [
        f"{x.name!r} has shape {shapes[x.name]}, but the model needs {x.shape}." for x in mismatched
    ]
    problems += name_problems({id: name_of[id] for id in missing}, unexpected)

    def in_order(ids: set[str]) -> tuple[str, ...]:
        return tuple(leaf.id for leaf in leaves if leaf.id in ids)

    found = in_order(loaded - wrong), tuple(missing), tuple(unexpected), in_order(wrong)
    return Plan(
        layout, fitting, LoadReport(*found, in_order(skipped), tuple(filter(None, problems)))
    )


def _top_level_hint(missing: list[str], unexpected: list[str]) -> str:
    for name in unexpected if missing else ():
        prefix = name.removesuffix(missing[0])
        if prefix.endswith(".") and {prefix + each for each in missing} <= set(unexpected):
            return f"All that is missing is under {prefix[:-1]!r}: pass that as top_level_key."
    return ""
