"""Records: a module's Params and States as host arrays, by id."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from burnjax.core.constants import Constants, computed_parts, constants_of, with_constants
from burnjax.core.devices import place_like, to_numpy
from burnjax.core.dtypes import convert, describe, is_float, kind_of
from burnjax.core.errors import InputError, suggest
from burnjax.core.flatten import FlatModule, Leaf, children, dotted
from burnjax.core.memory_maps import release_pages
from burnjax.core.sharding import mesh_sharding, put_shards

T = TypeVar("T")
Precision = Literal["full", "half", "double"]
Record = dict[str, NDArray[Any]]

_FLOAT_AND_INT = {"half": (np.float16, np.int16), "double": (np.float64, np.int64)}
_MAX_SUGGESTIONS = 20  # Each compares a name with all the unexpected ones.


class RecordWithConstants(Record):
    """They are no items, since those are what another framework's model expects."""

    constants: Constants


jax.tree_util.register_pytree_with_keys(
    RecordWithConstants,
    lambda record: (
        [(jax.tree_util.DictKey(id), record[id]) for id in sorted(record)],
        tuple(sorted(record)),
    ),
    lambda ids, arrays: dict(zip(ids, arrays, strict=True)),  # type: ignore[arg-type,return-value]
)


def check_precision(precision: str) -> None:
    if precision not in (choices := get_args(Precision)):
        raise ValueError(f"There is no precision {precision!r}. {suggest(precision, choices)}")


def into_record(module: object, precision: Precision) -> Record:
    check_precision(precision)
    # Copies, so that the record outlives a donated buffer.
    record = {
        x.id: in_precision(x.id, to_numpy(x.array).copy(), precision)
        for x in FlatModule(module).variables()
    }
    if constants := constants_of(module):
        record = RecordWithConstants(record)
        record.constants = constants
    return record


def in_precision(id: str, values: NDArray[Any], precision: Precision) -> NDArray[Any]:
    if precision == "full" or not (
        is_float(values) or jnp.issubdtype(values.dtype, np.signedinteger)
    ):
        return values
    dtype = _FLOAT_AND_INT[precision][0 if is_float(values) else 1]
    return convert(values, dtype, repr(id), "Use precision='full'.")


def load_record(module: T, record: Mapping[str, Any]) -> T:
    """Load every array or none, and list all that is wrong at once."""
    module, misfits = with_constants(module, getattr(record, "constants", {}))
    flat = FlatModule(shaped_as_stored(module, record))
    known = {id for leaf in flat.variables() for id in leaf.ids}
    missing = [leaf.id for leaf in flat.variables() if not any(id in record for id in leaf.ids)]
    unexpected = [name for name in record if name not in known]
    arrays, problems = take_arrays(flat.variables(), dict(record))
    if problems := [*name_problems({id: id for id in missing}, unexpected), *problems, *misfits]:
        heading = f"The record does not fit this {type(module).__name__}:"
        raise InputError("\n  ".join([heading, *problems]))
    return flat.with_arrays(arrays)


def shaped_as_stored(module: T, record: Mapping[str, Any], skipped: Collection[str] = ()) -> T:
    """Put zeros to load into wherever a computed weight takes the record's shapes and dtypes."""
    if not (parts := computed_parts(module)):
        return module
    flat, zeros = FlatModule(module), {}
    leaves = {id: leaf for leaf in flat.variables() for id in leaf.ids}
    for path, part in parts.items():
        ids = {name: dotted((*path, name)) for name, _ in children(part)}
        stored = {
            name: record[id]
            for name, id in ids.items()
            if id in leaves and id in record and id not in skipped
        }
        for name, like in stored.items() if part._takes_as_stored(stored) else ():
            leaf = leaves[ids[name]]
            dtype = leaf.array.dtype if is_float(like) else like.dtype
            zeros[leaf.id] = place_like(np.zeros(like.shape, dtype), leaf.array)
    return flat.with_arrays(zeros)


def name_problems(missing: Mapping[str, str], unexpected: Sequence[str]) -> list[str]:
    """Word what is missing and unexpected. `missing` maps each id to the name it was sought by."""
    problems = []
    for number, (id, name) in enumerate(missing.items()):
        near = difflib.get_close_matches(name, unexpected, 1) if number < _MAX_SUGGESTIONS else []
        sought = f" (as {name!r})" * (name != id)
        problems.append(f"{id!r} is missing{sought}." + "".join(f" Is it {x!r}?" for x in near))
    return problems + [f"{name!r} is unexpected." for name in unexpected]


def take_arrays(
    leaves: Iterable[Leaf], record: Record, *, places: bool = True
) -> tuple[dict[str, Any], list[str]]:
    """Return the record's array for each leaf, in its dtype and on its devices, and any problems.

    This empties `record` as it goes, so that the weights are held about once. Unless it `places`
    them, they stay the record's NumPy arrays.
    """
    arrays, problems = {}, []
    for leaf in leaves:
        if found := {id: np.asarray(record.pop(id)) for id in leaf.ids if id in record}:
            try:
                arrays[leaf.id] = _taken(found, leaf.array, places)
            except ValueError as error:
                problems.append(str(error))
            release_pages()
    return arrays, problems


def _taken(found: Record, target: Any, places: bool) -> Any:
    """Return the values for one Param or State, which if tied may be found under several ids."""
    (id, values), *others = found.items()
    if values.shape != target.shape:
        raise ValueError(f"{id!r} has shape {values.shape}, but the module's is {target.shape}.")
    if values.dtype.kind in "OSUc" or kind_of(values.dtype) != kind_of(target.dtype):
        raise ValueError(f"{id!r} is {describe(values)}, but the module's is {describe(target)}.")
    for other_id, other in others:
        if not np.array_equal(values, other, equal_nan=True):
            raise ValueError(f"{id!r} and {other_id!r} differ, but the module ties them.")

    def converted(part: NDArray[Any]) -> NDArray[Any]:
        return convert(np.asarray(part), target.dtype, repr(id), "Give the module a wider dtype.")

    if not places:
        return converted(values)
    # A copy, because JAX may share memory with a host array that its owner then changes.
    if sharding := mesh_sharding(target):
        return jax.block_until_ready(put_shards(values, sharding, lambda x: converted(x).copy()))
    return jax.block_until_ready(place_like(converted(values).copy(), target))
