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
from burnjax.core.param import Param, Variable

T = TypeVar("T")
KeyPath = tuple[Any, ...]
Structure = tuple[Any, ...]

_NODE, _SEQUENCE, _MAPPING, _VARIABLE, _TIE, _CONSTANT, _STATIC = range(7)
_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Node:
    """The part of a module that flattening needs."""

    _training: bool = True
    # Where a tree map has left something other than an array, such as a sharding, in the place
    # of a constant. It must flatten as a leaf again, and not as static data.
    _stand_ins: frozenset[KeyPath] = frozenset()


@dataclasses.dataclass(slots=True)
class Leaf:
    """One array of a module: a box with all the paths to it, or a constant."""

    content: Any
    paths: list[KeyPath]

    @property
    def id(self) -> str:
        return dotted(self.paths[0])

    @property
    def ids(self) -> list[str]:
        return [dotted(path) for path in self.paths]

    @property
    def array(self) -> Any:
        return self.content.array if isinstance(self.content, Variable) else self.content

    def with_array(self, array: Any) -> Any:
        """Return new content of the same sort around `array`."""
        content = self.content
        return content.wrap(array, content.frozen) if isinstance(content, Variable) else array


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


class FlatModule(Generic[T]):
    """A module, or a list, tuple or dict of modules, taken apart in field order."""

    def __init__(self, root: T, on_static: Callable[[KeyPath, Any], None] | None = None) -> None:
        self.leaves: list[Leaf] = []
        self._leaf_of_variable: dict[int, int] = {}
        self._stand_ins: set[KeyPath] = set()
        self._on_static = on_static
        self.structure = self._walk(root, ())

    def variables(self, kind: type[Variable] = Variable) -> list[Leaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf.content, kind)]

    def rebuild(self, change: Callable[[Leaf], Any], training: bool | None = None) -> T:
        """Return the root with `change(leaf)` as each slot's content."""
        root: T = build(self.structure, [change(leaf) for leaf in self.leaves], training)
        return root

    def with_arrays(self, arrays: dict[str, Any]) -> T:
        """Return the root with new arrays for some ids. Other boxes keep their identity."""
        return self.rebuild(
            lambda leaf: leaf.with_array(arrays[leaf.id]) if leaf.id in arrays else leaf.content
        )

    def _walk(self, value: Any, path: KeyPath) -> Structure:
        if isinstance(value, Variable):
            return self._walk_variable(value, path)
        if isinstance(value, _ARRAYS) or (self._stand_ins and path in self._stand_ins):
            self.leaves.append(Leaf(value, [path]))
            return (_CONSTANT, len(self.leaves) - 1)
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

    def _walk_all(self, items: Iterable[tuple[Any, Any]], path: KeyPath) -> tuple[Structure, ...]:
        return tuple([self._walk(item, (*path, name)) for name, item in items])

    def _walk_variable(self, variable: Variable, path: KeyPath) -> Structure:
        index = self._leaf_of_variable.setdefault(id(variable), len(self.leaves))
        if index < len(self.leaves):
            self.leaves[index].paths.append(path)
            return (_TIE, index)
        self.leaves.append(Leaf(variable, [path]))
        return (_VARIABLE, index, type(variable), variable.frozen)


def children(value: Any) -> list[tuple[Any, Any]]:
    """Return the parts of a module or a container, each with its name in ids."""
    if isinstance(value, Node):
        return [(name, getattr(value, each)) for each, name in id_names(type(value)).items()]
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    return list(value.items()) if isinstance(value, dict) else []


def count_params(root: Any) -> int:
    arrays = [leaf.array for leaf in FlatModule(root).variables(Param)]
    return sum(math.prod(array.shape) for array in arrays if is_float(array))


def build(structure: Structure, contents: Sequence[Any], training: bool | None = None) -> Any:
    """Undo `FlatModule`. Each content is a box, or a bare leaf that is boxed as the layout says."""
    contents = list(contents)

    def assemble(structure: Structure, place: KeyPath, stand_ins: list[KeyPath]) -> Any:
        kind = structure[0]
        if kind == _STATIC:
            return structure[2]
        if kind == _NODE:
            return assemble_node(*structure[1:])
        if kind == _SEQUENCE:
            items = [
                assemble(item, (*place, at), stand_ins) for at, item in enumerate(structure[2])
            ]
            return (
                structure[1]._make(items) if hasattr(structure[1], "_make") else structure[1](items)
            )
        if kind == _MAPPING:
            mapping = structure[1]()
            for key, item in zip(structure[2], structure[3], strict=True):
                mapping[key] = assemble(item, (*place, key), stand_ins)
            return mapping
        index = structure[1]
        if kind == _VARIABLE and not isinstance(contents[index], Variable):
            contents[index] = structure[2].wrap(contents[index], structure[3])
        elif kind == _CONSTANT and not isinstance(contents[index], _ARRAYS):
            stand_ins.append(place)
        return contents[index]

    def assemble_node(cls: type[Node], was_training: bool, fields: Sequence[Structure]) -> Node:
        node = object.__new__(cls)  # Neither __init__ nor __post_init__ runs again.
        stand_ins: list[KeyPath] = []
        for (each, name), item in zip(id_names(cls).items(), fields, strict=True):
            node.__dict__[each] = assemble(item, (name,), stand_ins)
        node.__dict__["_training"] = was_training if training is None else training
        if stand_ins:
            node.__dict__["_stand_ins"] = frozenset(stand_ins)
        return node

    return assemble(structure, (), [])
