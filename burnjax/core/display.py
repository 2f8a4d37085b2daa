"""Showing a module: as an outline of its parts, and as a table of its arrays."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from burnjax.core.dtypes import describe
from burnjax.core.flatten import Flat, Node, Path, Slot, children, count_params
from burnjax.core.param import Box, Param


def outline(module: Node) -> str:
    """One line a part. Equal neighbours in a list share theirs."""
    ties = {path: slot.id for slot in Flat(module).slots for path in slot.paths[1:]}
    return "\n".join(_lines(module, (), ties))


def _holds_parts(value: Any) -> bool:
    return isinstance(value, Node) or any(_holds_parts(child) for _, child in children(value))


def _inline(value: Any, path: Path, ties: dict[Path, str]) -> str:
    if path in ties:
        return f"tied to {ties[path]}"
    if isinstance(value, Box):
        return describe(value.array) + (" frozen" if value.frozen else "")
    return getattr(value, "__name__", None) or describe(value)


def _lines(value: Any, path: Path, ties: dict[Path, str]) -> Iterator[str]:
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
    slots = Flat(module).slots
    rows = [("id", "kind", "shape", "dtype", "frozen", "bytes"), *map(_row, slots)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]
    trainable = sum(
        slot.array.size
        for slot in slots
        if isinstance(slot.content, Param) and slot.content.trainable
    )
    totals = (
        f"{count_params(module):,} parameters, {trainable:,} of them trainable; "
        f"{sum(map(_bytes, slots)):,} bytes in all"
    )
    return "\n".join([*lines, totals])


def _bytes(slot: Slot) -> int:
    return int(math.prod(slot.array.shape) * slot.array.dtype.itemsize)


def _row(slot: Slot) -> tuple[str, ...]:
    box = slot.content if isinstance(slot.content, Box) else None
    return (
        " = ".join(slot.ids),
        "constant" if box is None else type(box).__name__,
        str(list(slot.array.shape)),
        str(slot.array.dtype),
        "" if box is None else "yes" if box.frozen else "no",
        f"{_bytes(slot):,}",
    )
