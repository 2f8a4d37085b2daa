"""Records: a module's Params and States as host arrays, by id."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from burnjax.core.devices import place_like
from burnjax.core.dtypes import convert, describe, is_float, kind_of
from burnjax.core.errors import InputError, suggest
from burnjax.core.flatten import FlatModule

T = TypeVar("T")
Precision = Literal["full", "half", "double"]
Record = dict[str, NDArray[Any]]

_FLOAT_AND_INT = {"half": (np.float16, np.int16), "double": (np.float64, np.int64)}


def into_record(module: object, precision: Precision) -> Record:
    if precision != "full" and precision not in _FLOAT_AND_INT:
        choices = ["full", *_FLOAT_AND_INT]
        raise ValueError(f"There is no precision {precision!r}. {suggest(precision, choices)}")
    # Copies, so that the record outlives a donated buffer.
    return {
        x.id: in_precision(x.id, np.array(x.array), precision)
        for x in FlatModule(module).variables()
    }


def in_precision(id: str, values: NDArray[Any], precision: Precision) -> NDArray[Any]:
    if precision == "full" or not (
        is_float(values) or jnp.issubdtype(values.dtype, np.signedinteger)
    ):
        return values
    dtype = _FLOAT_AND_INT[precision][0 if is_float(values) else 1]
    return convert(values, dtype, repr(id), "Use precision='full'.")


def load_record(module: T, record: Mapping[str, Any]) -> T:
    """Load every array or none, and list all that is wrong at once."""
    flat = FlatModule(module)
    known = {id for leaf in flat.variables() for id in leaf.ids}
    missing = [leaf.id for leaf in flat.variables() if not any(id in record for id in leaf.ids)]
    problems = [f"{id!r} is missing." for id in missing]
    for name in record:
        if name not in known:
            problems.append(f"{name!r} is unexpected. {suggest(name, missing) if missing else ''}")

    arrays = {}
    for leaf in flat.variables():
        if found := {id: np.asarray(record[id]) for id in leaf.ids if id in record}:
            try:
                arrays[leaf.id] = place_like(fitted(found, leaf.array), leaf.array)
            except ValueError as error:
                problems.append(str(error))
    if problems:
        lines = "".join(f"\n  {problem.strip()}" for problem in problems)
        raise InputError(f"The record does not fit this {type(module).__name__}:{lines}")
    return flat.with_arrays(arrays)


def fitted(found: Record, target: Any) -> NDArray[Any]:
    """Return the values for one box, which a record may hold under each of a tie's names."""
    (id, values), *others = found.items()
    if values.shape != target.shape:
        raise ValueError(f"{id!r} has shape {values.shape}, but the module's is {target.shape}.")
    if values.dtype.kind in "OSUc" or kind_of(values.dtype) != kind_of(target.dtype):
        raise ValueError(f"{id!r} is {describe(values)}, but the module's is {describe(target)}.")
    for other_id, other in others:
        if not np.array_equal(values, other, equal_nan=True):
            raise ValueError(f"{id!r} and {other_id!r} differ, but the module ties them.")
    # A copy, because JAX may share memory with a host array that its owner then changes.
    return convert(values, target.dtype, repr(id), "Give the module a wider dtype.").copy()
