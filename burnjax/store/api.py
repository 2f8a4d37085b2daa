"""Saving a module to a file, and loading one."""

import dataclasses
import functools
import mmap
import warnings
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jax import Array
from numpy.typing import NDArray

from burnjax.core import InputError, Module
from burnjax.core.constants import Constants, bare_arrays, constants_of, with_constants
from burnjax.core.devices import to_numpy
from burnjax.core.errors import suggest
from burnjax.core.flatten import FlatModule
from burnjax.core.memory_maps import release_pages
from burnjax.core.records import (
    Precision,
    Record,
    check_precision,
    in_precision,
    shaped_as_stored,
    take_arrays,
)
from burnjax.core.sharding import is_spread, writing_together
from burnjax.nn._internal import advice_on_base
from burnjax.store.adapters import ADAPTERS, tensor_specs
from burnjax.store.adapters.tensor_spec import TensorSpec
from burnjax.store.files import read_file, writer_for
from burnjax.store.formats import safetensors_file
from burnjax.store.formats.contents import Layout
from burnjax.store.formats.flax_file import from_tree
from burnjax.store.formats.marks import checksum
from burnjax.store.formats.streaming import LazyTensor
from burnjax.store.load_plan import (
    LoadReport,
    Plan,
    Renames,
    make_plan,
    matching,
    selected,
    skipped_ids,
    under,
)

M = TypeVar("M", bound=Module)


def save(
    model: Module,
    path: str | PathLike[str],
    *,
    precision: Precision = "full",
    layout: Layout = "burn",
    trainable_only: bool = False,
) -> None:
    """Write a model's Params, States and constants, and the scale of any LoRA adapters, to a file.

    A failed save leaves the old file intact. A file that is replaced keeps its mode, and a link
    stays one. If the model is sharded over several processes, each must call this, and the first
    writes.

    Args:
        model: The module to save.
        path: A name that ends in `.safetensors`, or in `.bpk` for Burn's Burnpack.
        precision: `"full"` keeps each array's dtype. `"half"` and `"double"` write floats and
            signed integers in 16 or 64 bits, and raise on overflow. Constants keep their dtypes.
        layout: `"burn"`, `"pytorch"` or `"flax"`: the framework whose tensor names and order of
            dims the file gets.
        trainable_only: Leave out all that is frozen, such as the weights under LoRA adapters.
            `load` then checks that its model has the same frozen weights.

    Example:
        >>> store.save(nn.LinearConfig(3, 2).init(key), "linear.safetensors", layout="pytorch")
        >>> store.read("linear.safetensors")["weight"].shape
        (2, 3)
    """
    _check_arguments("save", model, layout)
    check_precision(precision)
    path, write = Path(path), writer_for(Path(path))
    leaves, frozen = FlatModule(model).variables(), {}
    if trainable_only:
        if layout != "burn" or path.suffix.lower() != ".safetensors":
            raise ValueError(
                "save got trainable_only, which needs a .safetensors file in the default layout."
            )
        frozen = {leaf.id: leaf.array for leaf in leaves if leaf.content.frozen}
        leaves = [leaf for leaf in leaves if leaf.id not in frozen]
    if layout != "burn" or path.suffix.lower() == ".bpk":  # Their readers know nothing of ties.
        specs = tensor_specs(model, layout)
    else:
        specs = [TensorSpec(leaf.id, (leaf.id,), leaf.array.shape) for leaf in leaves]
    arrays = {id: leaf.array for leaf in leaves for id in leaf.ids}
    tensors = {spec.name: lazy_tensor(spec, arrays, precision) for spec in specs}
    if write is not safetensors_file.write:
        if any(map(is_spread, arrays.values())):
            raise ValueError("save got a model on several processes, which needs .safetensors.")
        write(path, tensors, layout, constants_of(model))
        return
    with writing_together(model) as writes:
        marks = constants_of(model), checksum(frozen) if frozen else None
        safetensors_file.write(path if writes else None, tensors, layout, *marks)


def lazy_tensor(spec: TensorSpec, arrays: Mapping[str, Any], precision: Precision) -> LazyTensor:
    def compute() -> NDArray[Any]:
        return spec.join([in_precision(id, to_numpy(arrays[id]), precision) for id in spec.ids])

    empty = [in_precision(id, np.empty(0, arrays[id].dtype), precision) for id in spec.ids]
    return LazyTensor(spec.shape, (np.concatenate(empty) if empty else compute()).dtype, compute)


def load(
    model: M,
    path: str | PathLike[str] | Mapping[str, Any],
    *,
    layout: Layout | None = None,
    top_level_key: str | None = None,
    rename: Renames = (),
    skip: Sequence[str] = (),
    partial: bool = False,
    on_report: Callable[[LoadReport], object] | None = None,
) -> M:
    """Return a copy of `model` with the weights of a file, matched by name.

    A file of burnjax also gives the constants and the LoRA scales that it was saved with.

    Args:
        model: Gives the structure, the dtypes and the devices. It may come from `jax.eval_shape`.
        path: A file of burnjax, Burn, PyTorch or Flax, or a nested dict of arrays.
        layout: `"burn"`, `"pytorch"` or `"flax"`. By default the layout that the file states, or
            else the one that fits best.
        top_level_key: Load only what is under this key, such as `"state_dict"`.
        rename: `(regex, replacement)` pairs, applied in turn to the file's tensor names.
        skip: Globs for the model's ids to leave as they are, and for the file's names to ignore.
        partial: Load what fits and warn about the rest, like PyTorch's `strict=False`.
        on_report: Is called with the `LoadReport`, and replaces that warning.

    Raises:
        InputError: The file cannot be read, or does not fit the model. The message lists the
            tensors that are missing, unexpected or of the wrong shape.

    Example:
        >>> config = nn.LinearConfig(3, 2)
        >>> model = config.init(key)
        >>> store.save(model, "linear.bpk")
        >>> loaded = store.load(jax.eval_shape(config.init, key), "linear.bpk")
        >>> bool((loaded.weight.value == model.weight.value).all())
        True
    """
    _check_arguments("load", model, layout or "burn")
    return _load(model, path, layout, top_level_key, rename, skip, partial, on_report)


def load_views(model: M, path: Path) -> M:
    """Return a model of views of the file, which takes no memory. It serves only to be saved."""
    return _load(model, path, None, None, (), (), partial=False, on_report=None, places=False)


def _load(
    model: M,
    path: str | PathLike[str] | Mapping[str, Any],
    layout: Layout | None,
    top_level_key: str | None,
    rename: Renames,
    skip: Sequence[str],
    partial: bool,
    on_report: Callable[[LoadReport], object] | None,
    places: bool = True,
) -> M:
    source = "the tree" if isinstance(path, Mapping) else str(path)
    tensors, stated, is_certain, frozen_checksum, constants = (
        from_tree(path) if isinstance(path, Mapping) else read_file(Path(path))
    )
    stated = stated if stated in ADAPTERS else None
    try:
        tensors = selected(tensors, top_level_key, rename)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        patterns = [skip] if isinstance(skip, str) else skip
        constants = selected(under(constants, top_level_key), None, rename)
        skipped = skipped_ids(model, [*tensors, *constants], patterns)
        model = shaped_as_stored(model, tensors, skipped)
        plan = make_plan(
            model, shapes, layout or (stated if is_certain else None), patterns, stated
        )
        if frozen_checksum and not (partial or patterns) and plan.report.missing:
            plan = _without_frozen(model, plan, frozen_checksum)
        model, plan = _with_constants(model, plan, constants, patterns)
        if on_report is not None:
            on_report(plan.report)
        if plan.report.problems and not (partial and plan.report.loaded):
            raise InputError(
                f"in the layout {plan.layout!r}, {plan.report}\n"
                "Pass another layout, rename, skip, or partial=True."
            )
        loaded = filled(model, plan, tensors, places)
    except ValueError as error:
        raise InputError(
            f"Cannot load {source} into this {type(model).__name__}: {error}"
        ) from None
    if plan.report.problems and on_report is None:
        warnings.warn(f"Loaded only a part of {source}: {plan.report}", stacklevel=3)
    return loaded


def _with_constants(
    model: M, plan: Plan, constants: Constants, skip: Sequence[str]
) -> tuple[M, Plan]:
    if not constants:
        return model, plan
    loaded, variables = set(plan.report.loaded), FlatModule(model).variables()
    left = {id for leaf in variables if leaf.id not in loaded for id in leaf.ids}
    left.update(matching([*constants, *bare_arrays(model)], skip))
    wanted = {id: values for id, values in constants.items() if id not in left}
    model, problems = with_constants(model, wanted, left)
    report = dataclasses.replace(plan.report, problems=(*plan.report.problems, *problems))
    return model, dataclasses.replace(plan, report=report)


def _without_frozen(model: Module, plan: Plan, stated: str) -> Plan:
    """Accept a file of the trainable arrays as whole, if the model has the others already."""
    report, missing, leaves = plan.report, set(plan.report.missing), FlatModule(model).variables()
    if report.unexpected or report.wrong_shape:
        return plan
    frozen = {leaf.id: leaf.array for leaf in leaves if leaf.id in missing}
    if not all(isinstance(x, Array) for x in frozen.values()) or checksum(frozen) != stated:
        raise InputError(
            "it holds only trainable weights, and the model's others are not those that it was "
            "saved with. Start from the same base model, in the same dtype and quantization, or "
            f"pass partial=True.{advice_on_base(model)}"
        )
    whole = dataclasses.replace(report, missing=(), problems=(), skipped=report.missing)
    return dataclasses.replace(plan, report=whole)


def filled(model: M, plan: Plan, tensors: Record, places: bool = True) -> M:
    """Empty `tensors` as the model fills, so that the weights are held about once."""
    found: Record = {}
    for spec in plan.specs:
        found |= dict(zip(spec.ids, _parts_of(spec, tensors[spec.name]), strict=True))
    tensors.clear()
    flat, wanted = FlatModule(model), set(plan.report.loaded)
    leaves = [x for x in flat.variables() if x.id in wanted]
    arrays, problems = take_arrays(leaves, found, places=places)
    if problems:
        raise InputError("\n  ".join(problems))
    return flat.with_arrays(arrays)


def _parts_of(spec: TensorSpec, tensor: Any) -> list[Any]:
    if not isinstance(tensor, LazyTensor):
        return spec.split(tensor)

    def part(number: int) -> NDArray[Any]:
        return spec.split(tensor.compute())[number]

    numbers = range(len(spec.ids))
    return [LazyTensor(spec.part_shape, tensor.dtype, functools.partial(part, x)) for x in numbers]


def read(path: str | PathLike[str]) -> Record:
    """Return a file's tensors as NumPy arrays, under its own names and in its own layout."""
    tensors = read_file(Path(path)).tensors
    for name, tensor in tensors.items():
        tensors[name] = tensor.copy() if isinstance(tensor.base, mmap.mmap) else tensor
        release_pages()
    return tensors


def _check_arguments(caller: str, model: object, layout: str) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{caller} got a {type(model).__name__} first, but expected (model, path).")
    if layout not in ADAPTERS:
        raise ValueError(f"There is no layout {layout!r}. {suggest(layout, ADAPTERS)}")
