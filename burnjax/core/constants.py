"""What a record keeps beside the Params and States: bare arrays, and numbers such as LoRA's scale.

Other frameworks have no place for these, so they travel apart from a record's tensors.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from burnjax.core.devices import place_like, to_numpy
from burnjax.core.dtypes import as_plain, convert, describe, is_float
from burnjax.core.flatten import FlatModule, KeyPath, children, dotted, with_children
from burnjax.core.param import Computed, Variable

T = TypeVar("T")
Constants = dict[str, NDArray[Any]]


def computed_parts(value: Any, path: KeyPath = ()) -> dict[KeyPath, Computed]:
    found = {path: value} if isinstance(value, Computed) else {}
    for name, part in children(value):
        found |= computed_parts(part, (*path, name))
    return found


def stored_numbers(module: object) -> dict[str, float]:
    """Return, by id, the static fields that belong with the weights."""
    return {
        dotted((*path, name)): value
        for path, part in computed_parts(module).items()
        for name in part._stored_fields
        if isinstance(value := getattr(part, name), int | float)
    }


def bare_arrays(module: object) -> dict[str, Any]:
    return {x.id: x.array for x in FlatModule(module).leaves if not isinstance(x.content, Variable)}


def constants_of(module: object) -> Constants:
    """Return copies. An array from `jax.eval_shape` has no values to keep."""
    arrays = {
        id: to_numpy(as_plain(x)).copy()
        for id, x in bare_arrays(module).items()
        if not isinstance(x, jax.ShapeDtypeStruct)
    }
    return arrays | {id: np.array(float(x)) for id, x in stored_numbers(module).items()}


def with_constants(
    module: T, constants: Constants, skipped: Collection[str] = ()
) -> tuple[T, list[str]]:
    """Return the module with those that fit, and any problems. It keeps those that are not given.

    A number is left as it is if the weights that it belongs with are among the `skipped` ids.
    """
    own, numbers = bare_arrays(module), stored_numbers(module)
    arrays, given, problems = {}, {}, []
    for id, values in constants.items():
        try:
            if id in own:
                arrays[id] = _like(id, values, own[id])
            elif id in numbers:
                given[id] = _checked(id, values, np.array(0.0)).item()
            elif lacking := own.keys() - constants.keys() - {*skipped}:  # It may have been renamed.
                problems.append(f"The constant {id!r} is unexpected. Is it {min(lacking)!r}?")
        except ValueError as error:
            problems.append(str(error))
    if arrays:
        module = FlatModule(module).with_arrays(arrays)
    return with_numbers(module, given, skipped), problems


def with_numbers(
    value: T, numbers: Mapping[str, float], skipped: Collection[str] = (), path: KeyPath = ()
) -> T:
    """Return the module with these of its `stored_numbers`."""
    if not numbers:
        return value
    parts = {name: with_numbers(x, numbers, skipped, (*path, name)) for name, x in children(value)}
    if isinstance(value, Computed) and value._stored_fields:
        last_weight = FlatModule(value).variables()[-1]
        if dotted((*path, *last_weight.paths[0])) not in skipped:
            for name in value._stored_fields:
                parts[name] = numbers.get(dotted((*path, name)), parts[name])
    return with_children(value, list(parts.values()))


def _like(id: str, values: NDArray[Any], own: Any) -> Any:
    if jnp.issubdtype(own.dtype, jax.dtypes.prng_key):
        words = place_like(_checked(id, values, jax.eval_shape(as_plain, own)), own)
        impl = jax.random.key_impl(own) if isinstance(own, jax.Array) else None
        return jax.random.wrap_key_data(words, impl=impl)
    values = _checked(id, values, own)
    # A weakly typed scalar must stay so, or it would widen what it multiplies.
    is_weak = getattr(own, "weak_type", False) and not values.ndim
    return place_like(values.item() if is_weak else values, own)


def _checked(id: str, values: NDArray[Any], own: Any) -> NDArray[Any]:
    if values.shape != own.shape or not (
        is_float(values) if is_float(own) else values.dtype.kind == own.dtype.kind
    ):
        raise ValueError(
            f"The constant {id!r} is {describe(values)}, but the module's is {describe(own)}."
        )
    return convert(values, own.dtype, repr(id), "Give the module a wider dtype.").copy()
