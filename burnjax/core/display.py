"""Showing a module: as an outline of its parts, and as a table of its arrays."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from burnjax.core.dtypes import describe
from burnjax.core.flatten import FlatModule, KeyPath, Leaf, Node, children, count_params
from burnjax.core.param import Param, Variable


def outline(module: Node) -> str:
    """One line a part. Equal neighbours in a list share theirs."""
    ties = {path: leaf.id for leaf in FlatModule(module).leaves for path in leaf.paths[1:]}
    return "\n".join(_lines(module, (), ties))


def _holds_parts(value: Any) -> bool:
    return isinstance(value, Node) or any(_holds_parts(child) for _, child in children(value))


def _inline(value: Any, path: KeyPath, ties: dict[KeyPath, str]) -> str:
    if path in ties:
        return f"tied to {ties[path]}"
    if isinstance(value, Variable):
        return describe(value.array) + (" frozen" if value.frozen else "")
    return getattr(value, "__name__", None) or describe(value)


def _lines(value: Any, path: KeyPath, ties: dict[KeyPath, str]) -> Iterator[str]:
    if not _holds_parts(value):
        yield _inline(value, path, ties)
        return
    parts, is_node = children(value), isinstance(value, Node)
    if is_node:
        options = [
            f"{name}={_inline(child, (*path, name), ties)}"
            for name, child in parts
            if child is not None and not _holds_parts(child)
        ]
        parts = [each for each in parts if _holds_parts(each[1])]
        title = f"{type(value).__name__}({', '.join(options)})"
    else:
        title = f"{type(value).__name__} of {len(parts)}"
    count = count_params(value)
    yield f"{title}  # {count:,} parameter{'s' * (count != 1)}" if count else title

    shown = [(name, list(_lines(child, (*path, name), ties))) for name, child in parts]
    is_numbered = isinstance(value, list | tuple)
    for _, run in itertools.groupby(shown, lambda each: each[1] if is_numbered else each[0]):
        names, (lines, *_) = zip(*run, strict=True)
        label = f"{names[0]}-{names[-1]}, each" if len(names) > 1 else names[0]
        yield f"  {label}: {lines[0]}"
        yield from (f"  {line}" for line in lines[1:])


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
