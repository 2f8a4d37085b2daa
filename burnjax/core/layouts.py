"""How each weight is laid out, for an optimizer that treats it as a matrix.

An optax transformation sees only `params()`, so the ids of that dict carry the layouts.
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
    """The id of a weight whose first dim is not that of its outputs."""

    layout: Layout


def layouts_of(layer: object) -> dict[str, Layout]:
    return getattr(layer, "_layouts", {})


def with_layouts(module: object, params: dict[str, Param]) -> dict[str, Any]:
    """Return the Params' arrays by id."""
    layouts: dict[int, Layout] = {}
    _collect(module, None, layouts)
    return {_marked(name, x, layouts.get(id(x))): x.array for name, x in params.items()}


def layouts_of_leaves(params: Any) -> Iterator[Layout | None]:
    """Yield one for each leaf of a tree that holds `params()`, or a whole module."""
    for path, part in jax.tree.leaves_with_path(params, lambda x: isinstance(x, Node)):
        if isinstance(part, Node):
            known = {x.id: x.content for x in FlatModule(part).variables(Param)}
            ids = {id: id for id in with_layouts(part, known)}
            for inner, _ in jax.tree.leaves_with_path(part):
                name = jax.tree_util.keystr(inner, simple=True, separator=".")
                yield getattr(ids.get(name), "layout", None)
        else:
            yield getattr(getattr(path[-1], "key", None), "layout", None) if path else None


def _collect(value: Any, layout: Layout | None, found: dict[int, Layout]) -> None:
    if isinstance(value, Param):
        if layout is not None:
            found.setdefault(id(value), layout)
    elif parts := children(value):
        own, inherited = layouts_of(value), layout if isinstance(value, Computed) else None
        for name, part in parts:
            _collect(part, own.get(name, inherited), found)


def _marked(id: str, param: Param, layout: Layout | None) -> str:
    if layout is None or not (layout.inputs_first or len(param.array.shape) > layout.ndim):
        return id
    marked = WeightId(id)
    marked.layout = layout
    return marked
