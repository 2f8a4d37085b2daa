"""How each weight is laid out, for an optimizer that treats it as a matrix.

An optax transformation sees only `params()`, and there a row-layout map from 4 to 16 has the id and
the shape of a column-layout map from 16 to 4. So the ids of that dict carry the layouts. A subclass
of dict could too, but JAX would not map over it together with a plain dict.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from burnjax.core.flatten import FlatModule, Node, children
from burnjax.core.param import Computed, Param


class Layout(NamedTuple):
    """A layer gives one for each of its weights, by field, in its attribute `_layouts`."""

    ndim: int  # Any dims before these are those of layers that are stacked for `scan`.
    inputs_first: bool = False  # In PyTorch's Linear and convolutions, the outputs are first.


class WeightId(str):
    """The id of any Param of two dims or more, so that a plain `str` is known to have lost this."""

    layout: Layout


def layouts_of(layer: object) -> dict[str, Layout]:
    return getattr(layer, "_layouts", {})


def with_layouts(module: object, params: dict[str, Param]) -> dict[str, Any]:
    """Return the Params' arrays by id."""
    layouts: dict[int, Layout] = {}
    _collect(module, None, layouts)
    return {_marked(name, x, layouts.get(id(x))): x.array for name, x in params.items()}


def ids_of_leaves(params: Any) -> Iterator[Any]:
    """Yield each leaf's key, in a tree that holds `params()` or whole modules, or else None."""
    for path, part in jax.tree.leaves_with_path(params, lambda x: isinstance(x, Node)):
        if isinstance(part, Node):
            known = {x.id: x.content for x in FlatModule(part).variables(Param)}
            ids = {id: id for id in with_layouts(part, known)}
            for inner, _ in jax.tree.leaves_with_path(part):
                yield ids.get(jax.tree_util.keystr(inner, simple=True, separator="."))
        else:
            yield getattr(path[-1], "key", None) if path else None


def _collect(value: Any, layout: Layout | None, found: dict[int, Layout]) -> None:
    if isinstance(value, Param):
        if layout is not None:
            found.setdefault(id(value), layout)
    elif parts := children(value):
        own, inherited = layouts_of(value), layout if isinstance(value, Computed) else None
        for name, part in parts:
            _collect(part, own.get(name, inherited), found)


def _marked(id: str, param: Param, layout: Layout | None) -> str:
    # A tree map may have left something without dims in the array's place, such as a sharding.
    if (ndim := getattr(param.array, "ndim", 0)) < 2:
        return id
    marked = WeightId(id)
    marked.layout = layout or Layout(ndim)
    return marked
