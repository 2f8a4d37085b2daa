"""Taking a module apart into arrays and a hashable layout, and putting it together again.

The outermost module flattens all that is below it, since only it can see a tie between two
of its parts. A layout is a nest of plain tuples, which jit compares quickly.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from burnjax.core.dtypes import is_float
from burnjax.core.fields import id_names
from burnjax.core.param import Box, Param

T = TypeVar("T")
Path = tuple[Any, ...]
Layout = tuple[Any, ...]

_NODE, _SEQUENCE, _MAPPING, _BOX, _TIE, _CONSTANT, _STATIC = range(7)
_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Node:
    """The part of a module that flattening needs."""

    _training: bool = True
    # Where a tree map has left something other than an array, such as a sharding, in the place
    # of a constant. It must flatten as a leaf again, and not as static data.
    _stand_ins: frozenset[Path] = frozenset()


@dataclasses.dataclass(slots=True)
class Slot:
    """One array of a module: a box with all the paths to it, or a constant."""

    content: Any
    paths: list[Path]

    @property
    def id(self) -> str:
        return dotted(self.paths[0])

    @property
    def ids(self) -> list[str]:
        return [dotted(path) for path in self.paths]

    @property
    def array(self) -> Any:
        return self.content.array if isinstance(self.content, Box) else self.content

    def holding(self, array: Any) -> Any:
        """Return new content of the same sort around `array`."""
        content = self.content
        return content.around(array, content.frozen) if isinstance(content, Box) else array


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Flat(Generic[T]):
    """A module, or a list, tuple or dict of modules, taken apart in field order."""

    def __init__(self, root: T, on_static: Callable[[Path, Any], None] | None = None) -> None:
        self.slots: list[Slot] = []
        self._slot_of_box: dict[int, int] = {}
        self._stand_ins: set[Path] = set()
        self._on_static = on_static
        self.layout = self._walk(root, ())

    def boxes(self, sort: type[Box] = Box) -> list[Slot]:
        return [slot for slot in self.slots if isinstance(slot.content, sort)]

    def rebuild(self, change: Callable[[Slot], Any], training: bool | None = None) -> T:
        """Return the root with `change(slot)` as each slot's content."""
        root: T = build(self.layout, [change(slot) for slot in self.slots], training)
        return root

    def with_arrays(self, arrays: dict[str, Any]) -> T:
        """Return the root with new arrays for some ids. Other boxes keep their identity."""
        return self.rebuild(
            lambda slot: slot.holding(arrays[slot.id]) if slot.id in arrays else slot.content
        )

    def _walk(self, value: Any, path: Path) -> Layout:
        if isinstance(value, Box):
            return self._walk_box(value, path)
        if isinstance(value, _ARRAYS) or (self._stand_ins and path in self._stand_ins):
            self.slots.append(Slot(value, [path]))
            return (_CONSTANT, len(self.slots) - 1)
        if isinstance(value, Node):
            self._stand_ins.update(path + place for place in value._stand_ins)
            fields = ((name, getattr(value, each)) for each, name in id_names(type(value)).items())
            return (_NODE, type(value), value._training, self._walk_all(fields, path))
        if type(value) in (list, tuple) or hasattr(type(value), "_make"):
            return (_SEQUENCE, type(value), self._walk_all(enumerate(value), path))
        if isinstance(value, dict):
            return (_MAPPING, type(value), tuple(value), self._walk_all(value.items(), path))
        if self._on_static is not None:
            self._on_static(path, value)
        return (_STATIC, type(value), value)  # With the type, since 1 == 1.0 == True.

    def _walk_all(self, items: Iterable[tuple[Any, Any]], path: Path) -> tuple[Layout, ...]:
        return tuple([self._walk(item, (*path, name)) for name, item in items])

    def _walk_box(self, box: Box, path: Path) -> Layout:
        index = self._slot_of_box.setdefault(id(box), len(self.slots))
        if index < len(self.slots):
            self.slots[index].paths.append(path)
            return (_TIE, index)
        self.slots.append(Slot(box, [path]))
        return (_BOX, index, type(box), box.frozen)


def children(value: Any) -> list[tuple[Any, Any]]:
    """Return the parts of a module or a container, each with its name in ids."""
    if isinstance(value, Node):
        return [(name, getattr(value, each)) for each, name in id_names(type(value)).items()]
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    return list(value.items()) if isinstance(value, dict) else []


def count_params(root: Any) -> int:
    arrays = [slot.array for slot in Flat(root).boxes(Param)]
    return sum(math.prod(array.shape) for array in arrays if is_float(array))


def build(layout: Layout, contents: Sequence[Any], training: bool | None = None) -> Any:
    """Undo `Flat`. Each content is a box, or a bare leaf that is boxed as the layout says."""
    contents = list(contents)

    def assemble(layout: Layout, place: Path, stand_ins: list[Path]) -> Any:
        sort = layout[0]
        if sort == _STATIC:
            return layout[2]
        if sort == _NODE:
            return assemble_node(*layout[1:])
        if sort == _SEQUENCE:
            items = [assemble(item, (*place, at), stand_ins) for at, item in enumerate(layout[2])]
            return layout[1]._make(items) if hasattr(layout[1], "_make") else layout[1](items)
        if sort == _MAPPING:
            mapping = layout[1]()
            for key, item in zip(layout[2], layout[3], strict=True):
                mapping[key] = assemble(item, (*place, key), stand_ins)
            return mapping
        index = layout[1]
        if sort == _BOX and not isinstance(contents[index], Box):
            contents[index] = layout[2].around(contents[index], layout[3])
        elif sort == _CONSTANT and not isinstance(contents[index], _ARRAYS):
            stand_ins.append(place)
        return contents[index]

    def assemble_node(cls: type[Node], was_training: bool, fields: Sequence[Layout]) -> Node:
        node = object.__new__(cls)  # Neither __init__ nor __post_init__ runs again.
        stand_ins: list[Path] = []
        for (each, name), item in zip(id_names(cls).items(), fields, strict=True):
            node.__dict__[each] = assemble(item, (name,), stand_ins)
        node.__dict__["_training"] = was_training if training is None else training
        if stand_ins:
            node.__dict__["_stand_ins"] = frozenset(stand_ins)
        return node

    return assemble(layout, (), [])
