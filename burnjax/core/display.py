"""Showing a module: as an outline of its parts, and as a table of its arrays."""

import itertools
import math
import textwrap
from typing import Any

from burnjax.core.dtypes import describe
from burnjax.core.flatten import ARRAYS, FlatModule, KeyPath, Leaf, Node, children, count_params
from burnjax.core.param import Param, Variable


def outline(module: Node) -> str:
    """Describe a module, without reading its arrays. Equal neighbours in a list are shown once."""
    ties = {path: leaf.id for leaf in FlatModule(module).leaves for path in leaf.paths[1:]}
    return _outline(module, (), ties)


def _holds(value: Any, kind: type | tuple[type, ...] = Node) -> bool:
    return isinstance(value, kind) or any(_holds(child, kind) for _, child in children(value))


def _inline(value: Any, path: KeyPath, ties: dict[KeyPath, str]) -> str:
    if path in ties:
        return f"tied to {ties[path]}"
    if isinstance(value, Variable):
        return describe(value.array) + (" frozen" if value.frozen else "")
    if children(value) and _holds(value, (Variable, *ARRAYS)):  # Its repr would fetch the values.
        items = {name: _inline(child, (*path, name), ties) for name, child in children(value)}
        if isinstance(value, dict):
            return "{" + ", ".join(f"{name!r}: {text}" for name, text in items.items()) + "}"
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(items.values()))
    return getattr(value, "__name__", None) or describe(value)


def _outline(value: Any, path: KeyPath, ties: dict[KeyPath, str]) -> str:
    if not _holds(value):
        return _inline(value, path, ties)
    parts = children(value)
    details = f" of {len(parts)}"
    if isinstance(value, Node):
        options = [
            f"{name}={_inline(child, (*path, name), ties)}"
            for name, child in parts
            if child is not None and not _holds(child)
        ]
        parts, details = [each for each in parts if _holds(each[1])], f"({', '.join(options)})"
    if count := count_params(value):
        details += f"  # {count:,} parameter{'s' * (count != 1)}"

    lines = [type(value).__name__ + details]
    shown = [(name, _outline(child, (*path, name), ties)) for name, child in parts]
    is_numbered = isinstance(value, list | tuple)
    for _, run in itertools.groupby(shown, lambda each: each[1] if is_numbered else each[0]):
        names, (text, *_) = zip(*run, strict=True)
        label = f"{names[0]}-{names[-1]}, each" if len(names) > 1 else names[0]
        lines.append(textwrap.indent(f"{label}: {text}", "  "))
    return "\n".join(lines)


def summary(module: Node) -> str:
    """Return a table of each array's id, kind, shape, dtype, frozen flag and bytes."""
    if not isinstance(module, Node):
        raise TypeError(f"summary got a {type(module).__name__}, but expected a module.")
    leaves = FlatModule(module).leaves
    rows = [("id", "kind", "shape", "dtype", "frozen", "bytes"), *map(_row, leaves)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]
    trainable = sum(
        leaf.array.size
        for leaf in leaves
        if isinstance(leaf.content, Param) and leaf.content.trainable
    )
    totals = (
        f"{count_params(module):,} parameters, {trainable:,} of them trainable; "
        f"{sum(map(_bytes, leaves)):,} bytes in all"
    )
    return "\n".join([*lines, totals])


def _bytes(leaf: Leaf) -> int:
    return int(math.prod(leaf.array.shape) * leaf.array.dtype.itemsize)


def _row(leaf: Leaf) -> tuple[str, ...]:
    variable = leaf.content if isinstance(leaf.content, Variable) else None
    return (
        " = ".join(leaf.ids),
        "constant" if variable is None else type(variable).__name__,
        str(list(leaf.array.shape)),
        str(leaf.array.dtype),
        "" if variable is None else "yes" if variable.frozen else "no",
        f"{_bytes(leaf):,}",
    )
