"""Taking a module apart into arrays and a hashable structure, and putting it together again.

A structure is a nest of plain tuples, each of which starts with its kind.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from burnjax.core.dtypes import is_float
from burnjax.core.fields import id_names
from burnjax.core.param import Param, Variable, metadata_of, rewrap, wrap

T = TypeVar("T")
KeyPath = tuple[Any, ...]
Structure = tuple[Any, ...]

NODE, SEQUENCE, MAPPING, VARIABLE, TIE, CONSTANT, SUBMODULE, ALIAS, STATIC = range(9)
ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Node:
    """The part of a module that flattening needs."""

    __slots__ = ("__dict__", "__weakref__", "_cache", "_is_new")  # The last two are `pytree.py`'s.

    _cache: Any
    _training: bool = True
    # Where a tree map has left something else, such as a sharding, in the place of a constant or
    # of a submodule. It must flatten as a leaf again, and not as static data.
    _stand_ins: frozenset[KeyPath] = frozenset()
    _submodule_stand_ins: frozenset[KeyPath] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # A copy must not share the cache.


@dataclasses.dataclass(eq=False)
class Alias:
    """Stands for a later use of a tied Param, in a submodule that a tree map takes out.

    It has no leaves, so a tie has one. It reads like the Param until it is itself flattened.
    """

    number: int
    target: Any = dataclasses.field(default=None, repr=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self.target is None:
            raise AttributeError(
                "This weight is tied to one in another part of the model, and a tree map has "
                "parted the two. Take submodules out with burnjax.named_modules or map_modules."
            )
        return getattr(self.target, name)


@dataclasses.dataclass(slots=True)
class Leaf:
    """One array of a module: a Variable with all the paths to it, or a constant."""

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
        """Return new content of the same kind around `array`."""
        return rewrap(self.content, array) if isinstance(self.content, Variable) else array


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
        """Return the root with `change(leaf)` as each leaf's content."""
        root: T = build(self.structure, [change(leaf) for leaf in self.leaves], training)
        return root

    def with_arrays(self, arrays: dict[str, Any]) -> T:
        """Return the root with new arrays for some ids. Other Variables keep their identity."""
        return self.rebuild(
            lambda leaf: leaf.with_array(arrays[leaf.id]) if leaf.id in arrays else leaf.content
        )

    def _walk(self, value: Any, path: KeyPath) -> Structure:
        if isinstance(value, Variable):
            return self._walk_variable(value, path)
        if isinstance(value, ARRAYS) or (self._stand_ins and path in self._stand_ins):
            return (CONSTANT, self._add_leaf(value, path))
        if isinstance(value, Node):
            self._stand_ins.update(path + place for place in value._stand_ins)
            return (NODE, type(value), value._training, self._walk_all(children(value), path))
        if _is_sequence(value):
            return (SEQUENCE, type(value), self._walk_all(enumerate(value), path))
        if isinstance(value, dict):
            return (MAPPING, type(value), tuple(value), self._walk_all(value.items(), path))
        if self._on_static is not None:
            self._on_static(path, value)
        return (STATIC, type(value), value)  # With the type, since 1 == 1.0 == True.

    def _walk_all(self, items: Iterable[tuple[Any, Any]], path: KeyPath) -> tuple[Structure, ...]:
        return tuple([self._walk(item, (*path, name)) for name, item in items])

    def _walk_variable(self, variable: Variable, path: KeyPath) -> Structure:
        index = self._leaf_of_variable.setdefault(id(variable), len(self.leaves))
        if index < len(self.leaves):
            self.leaves[index].paths.append(path)
            return (TIE, index)
        return (VARIABLE, self._add_leaf(variable, path), type(variable), metadata_of(variable))

    def _add_leaf(self, content: Any, path: KeyPath) -> int:
        self.leaves.append(Leaf(content, [path]))
        return len(self.leaves) - 1


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or hasattr(type(value), "_make")


def _sequence(cls: Any, items: Iterable[Any]) -> Any:
    return cls._make(items) if hasattr(cls, "_make") else cls(items)


def _mapping(cls: Any, keys: Iterable[Any], items: Iterable[Any]) -> Any:
    mapping = cls()
    for key, item in zip(keys, items, strict=True):
        mapping[key] = item
    return mapping


def children(value: Any) -> list[tuple[Any, Any]]:
    """Return the parts of a module or a container, each with its name in ids."""
    if isinstance(value, Node):
        return [(name, getattr(value, each)) for each, name in id_names(type(value)).items()]
    if _is_sequence(value):
        return list(enumerate(value))
    return list(value.items()) if isinstance(value, dict) else []


def with_children(value: T, parts: Sequence[Any]) -> T:
    """Return a copy of a module or a container with other parts, or itself if none differs."""
    if all(new is old for new, (_, old) in zip(parts, children(value), strict=True)):
        return value
    copy: T
    if isinstance(value, Node):
        copy = object.__new__(type(value))
        vars(copy).update(vars(value) | dict(zip(id_names(type(value)), parts, strict=True)))
        vars(copy).pop("forward", None)  # That of `with_forwards` calls the original.
    elif isinstance(value, dict):
        copy = _mapping(type(value), value, parts)
    else:
        copy = _sequence(type(value), parts)
    return copy


def count_params(root: Any) -> int:
    arrays = [leaf.array for leaf in FlatModule(root).variables(Param)]
    return sum(math.prod(array.shape) for array in arrays if is_float(array))


def build(structure: Structure, contents: Sequence[Any], training: bool | None = None) -> Any:
    """Undo `FlatModule`. A content that should be a Variable, but is a bare leaf, is wrapped."""
    contents = list(contents)

    def assemble(structure: Structure, place: KeyPath, owner: dict[str, Any]) -> Any:
        kind = structure[0]
        if kind == STATIC:
            return structure[2]
        if kind == ALIAS:
            return Alias(structure[1])
        if kind == NODE:
            return assemble_node(*structure[1:])
        if kind == SEQUENCE:
            items = [assemble(x, (*place, at), owner) for at, x in enumerate(structure[2])]
            return _sequence(structure[1], items)
        if kind == MAPPING:
            pairs = zip(*structure[2:], strict=True)
            items = [assemble(x, (*place, key), owner) for key, x in pairs]
            return _mapping(structure[1], structure[2], items)
        index = structure[1]
        content = contents[index]
        if kind == VARIABLE and not isinstance(content, Variable):
            content = contents[index] = wrap(structure[2], content, structure[3])
        elif kind == CONSTANT and not isinstance(content, ARRAYS):
            owner["_stand_ins"] = owner.get("_stand_ins", frozenset()) | {place}
        elif kind == SUBMODULE and not _can_be_a_field(content):
            owner["_submodule_stand_ins"] = owner.get("_submodule_stand_ins", frozenset()) | {place}
        return content

    def assemble_node(cls: type[Node], was_training: bool, fields: Sequence[Structure]) -> Node:
        node = object.__new__(cls)  # Neither __init__ nor __post_init__ runs again.
        owner = vars(node)
        for (each, name), item in zip(id_names(cls).items(), fields, strict=True):
            owner[each] = assemble(item, (name,), owner)
        owner["_training"] = was_training if training is None else training
        return node

    return assemble(structure, (), {})


def _can_be_a_field(content: Any) -> bool:
    """Whether a tree map's result replaces a submodule for good, as a function may."""
    return isinstance(content, Node | Variable) or callable(content) or bool(children(content))


def untie_error(caller: str, ids: Sequence[str]) -> ValueError:
    return ValueError(
        f"{caller} would untie {' and '.join(ids)}. Put one Param in all these places, or change "
        "the whole module with with_params, map or no_grad. To untie on purpose, use "
        "burnjax.replace_at or map_modules with untie=True."
    )
