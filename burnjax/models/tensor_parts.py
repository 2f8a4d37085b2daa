"""Weights that a file holds in other pieces than the model: one for each expert, or fused."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from burnjax.core import InputError
from burnjax.core.records import Record
from burnjax.store._internal import LazyTensor, TensorSpec

_EXPERT = "*"


def by_name(specs: Sequence[TensorSpec]) -> dict[str, list[TensorSpec]]:
    """Those that share a name are fused in the file, along their first dim and in this order."""
    groups = collections.defaultdict(list)
    for spec in specs:
        groups[spec.name].append(spec)
    return dict(groups)


def is_per_expert(name: str) -> bool:
    return _EXPERT in name


def as_in_model(specs: Sequence[TensorSpec], tensors: Record) -> list[TensorSpec]:
    """Stack and split the file's `tensors` in place, and return a spec for each of the results."""
    apart = []
    for name, group in by_name(specs).items():
        if is_per_expert(name) and name not in tensors:
            _stack(name, group[0], tensors)
        apart += _split(name, group, tensors) if len(group) > 1 else group
    return apart


def _stack(name: str, spec: TensorSpec, tensors: Record) -> None:
    numbered = (name.replace(_EXPERT, str(number)) for number in itertools.count())
    names = list(itertools.takewhile(tensors.__contains__, numbered))
    if 0 < len(names) < spec.shape[0]:
        lacking = name.replace(_EXPERT, str(len(names)))
        raise InputError(f"it lacks {lacking!r}, but the model has {spec.shape[0]} experts.")
    for other in names:
        if tensors[other].shape != tensors[names[0]].shape:
            raise InputError(
                f"{other!r} has shape {tensors[other].shape}, but {names[0]!r} has "
                f"{tensors[names[0]].shape}."
            )
    if names:
        parts = [tensors.pop(each) for each in names]
        dtype = np.concatenate([np.empty(0, x.dtype) for x in parts]).dtype
        stack: Any = LazyTensor((len(parts), *parts[0].shape), dtype, lambda: np.stack(parts))
        tensors[name] = stack


def _split(name: str, group: list[TensorSpec], tensors: Record) -> list[TensorSpec]:
    ends = list(itertools.accumulate(spec.shape[0] for spec in group))
    if name not in tensors:
        return group
    if (shape := tensors[name].shape) != (expected := (ends[-1], *group[0].shape[1:])):
        raise InputError(f"{name!r} has shape {shape}, but the model needs {expected}.")
    names = [f"{name}[{end - x.shape[0]}:{end}]" for x, end in zip(group, ends, strict=True)]
    tensors |= zip(names, np.split(tensors.pop(name), ends[:-1]), strict=True)
    return [dataclasses.replace(x, name=each) for x, each in zip(group, names, strict=True)]


def as_in_file(name: str, parts: Sequence[LazyTensor]) -> dict[str, LazyTensor]:
    """Return the file's tensors, given those of the specs that have this name."""
    whole = parts[0]
    if len(parts) > 1:
        shape = sum(x.shape[0] for x in parts), *whole.shape[1:]
        dtype = np.concatenate([np.empty(0, x.dtype) for x in parts]).dtype
        whole = LazyTensor(shape, dtype, lambda: np.concatenate([x.compute() for x in parts]))
    if not is_per_expert(name):
        return {name: whole}
    waiting: dict[int, Any] = {}  # So that the stack is computed once, and held no longer.

    def take(number: int) -> Any:
        if number not in waiting:
            waiting.update(enumerate(whole.compute()))
        return waiting.pop(number)

    return {
        name.replace(_EXPERT, str(number)): LazyTensor(
            whole.shape[1:], whole.dtype, functools.partial(take, number)
        )
        for number in range(whole.shape[0])
    }
