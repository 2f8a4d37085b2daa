"""The named terms that a loss reports besides itself, and their means over many batches."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
from jax import Array

# For each name, the weighted sum and the weight. The host keeps them, so no step has to know them.
Sums = dict[str, list[float]]


class WithExtras:
    """Gives a named tuple the attribute `extras`, and leaves it the length that programs unpack."""

    extras: Mapping[str, Array] = MappingProxyType({})

    def __init_subclass__(cls) -> None:
        def unflatten(_: None, parts: Iterable[Any]) -> Any:
            *fields, extras = parts
            return cls._build(fields, extras)

        jax.tree_util.register_pytree_with_keys(cls, _flatten, unflatten)

    @classmethod
    def _build(cls, fields: Any, extras: Any) -> Self:
        built: Self = tuple.__new__(cls, fields)  # type: ignore[type-var]
        built.extras = {} if extras is None else extras
        return built

    def _replace(self, **changes: Any) -> Self:
        extras = changes.pop("extras", self.extras)
        return self._build(super()._replace(**changes), extras)  # type: ignore[misc]

    __replace__ = _replace


def _flatten(node: Any) -> tuple[list[Any], None]:
    parts = node._asdict() | {"extras": dict(node.extras)}
    return [(jax.tree_util.GetAttrKey(name), part) for name, part in parts.items()], None


def added(sums: Sums, means: Mapping[str, Any], weight: Any) -> Sums:
    """Return `sums` with the means of one more batch."""
    new = dict(sums)
    for name, mean in means.items() if means and weight else ():
        total, count = new.get(name, (0.0, 0.0))
        new[name] = [total + float(mean) * float(weight), count + float(weight)]
    return new


def means_of(sums: Sums) -> dict[str, float]:
    return {name: total / weight for name, (total, weight) in sums.items()}
