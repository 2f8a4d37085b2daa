"""Registering modules with JAX. A module's children are its arrays and its submodules.

A tie must flatten to one leaf, so the innermost module that holds all its uses hands JAX an `Alias`
for each later one, and joins them again on unflatten.

Finding ties takes a walk over all that is below a module, and jit flattens on each call. So each
module caches what it has found. A module that unflatten has just built needs no walk at all, since
its treedef lists the only ties that it can have. `benchmarks.host_overhead` times both.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

import jax
from jax import Array
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero

from burnjax.core import flatten
from burnjax.core.dtypes import is_float
from burnjax.core.fields import id_names
from burnjax.core.flatten import Alias, FlatModule, KeyPath, Node, Structure, children, dotted
from burnjax.core.param import Metadata, Param, Variable

# The number of a tie's aliases, and the paths to its uses.
_Ties = tuple[tuple[int, tuple[KeyPath, ...]], ...]
# The lists and dicts in a module and below it, each with its items, which a user may change.
_Containers = tuple[tuple[Any, tuple[Any, ...]], ...]
# What flatten returns, a copy of the fields, the containers, and the Variables and aliases below
# by identity, if a walk has found them. One plain tuple costs the garbage collector least.
_Cache = tuple[tuple[Any, ...], "_Treedef", dict[str, Any], _Containers, Any]

# These get past the frozen dataclass, and quickly.
_new, _set = object.__new__, object.__setattr__
_set_fields, _set_cache, _set_is_new = (
    vars(Node)[name].__set__ for name in ("__dict__", "_cache", "_is_new")
)


def register(cls: type[Node]) -> None:
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, _unflatten, _flatten)


class _Level(FlatModule[Node]):
    """One module taken apart, with its submodules as leaves."""

    def __init__(self, module: Node) -> None:
        self.variables_below: list[Any] = []
        self.containers: list[Any] = []
        self._submodule_stand_ins = module._submodule_stand_ins
        super().__init__(module)

    def _walk(self, value: Any, path: KeyPath) -> Structure:
        if path and isinstance(value, Node):
            *_, containers, variables = _walked(value)
            self.variables_below += variables.values()
            self.containers += containers
            return (flatten.SUBMODULE, self._add_leaf(value, path))
        if self._submodule_stand_ins and path in self._submodule_stand_ins:
            return (flatten.SUBMODULE, self._add_leaf(value, path))
        if isinstance(value, Variable | Alias):
            self.variables_below.append(value)
        elif isinstance(value, list | dict):
            self.containers.append((value, _items(value)))
        if isinstance(value, Alias):
            return (flatten.ALIAS, value.number)
        return super()._walk(value, path)


@dataclasses.dataclass(unsafe_hash=True)
class _Treedef:
    """One module's static part, with a plan that spares `_unflatten` the general `build`."""

    structure: Structure
    paths: tuple[KeyPath, ...] = dataclasses.field(repr=False)
    ties: _Ties

    def __post_init__(self) -> None:
        _, self.cls, training, fields = self.structure
        self.keys = [jax.tree_util.GetAttrKey(dotted(path)) for path in self.paths]
        self.untrained = list(_untrained(self.structure))
        self.has_plan = True
        self.statics: dict[str, Any] = {**dict.fromkeys(id_names(self.cls)), "_training": training}
        self.variables: list[tuple[str, int, type, Metadata]] = []
        self.aliases: list[tuple[str, int]] = []
        self.submodules: list[tuple[str, int]] = []
        # Each list of submodules, with the static items among them, such as a Sequential's `relu`.
        self.lists: list[tuple[str, type, slice, list[tuple[int, Any]]]] = []
        for name, field in zip(id_names(self.cls), fields, strict=True):
            self._plan(name, field)
        self.has_more_than_variables = bool(self.aliases or self.submodules or self.lists)

    def _plan(self, name: str, field: Structure) -> None:
        match field:
            case (flatten.VARIABLE, index, cls, metadata):
                unusual = tuple(x for x in metadata if getattr(cls, x[0], ...) is not x[1])
                self.variables.append((name, index, cls, unusual))
            case (flatten.ALIAS, number):
                self.aliases.append((name, number))
            case (flatten.SUBMODULE, index):
                self.submodules.append((name, index))
            case (flatten.SEQUENCE, cls, items) if cls in (list, tuple) and {
                item[0] for item in items if not _is_immutable(item)
            } == {flatten.SUBMODULE}:
                places = [item[1] for item in items if item[0] == flatten.SUBMODULE]
                statics = [
                    (at, flatten.build(x, ())) for at, x in enumerate(items) if _is_immutable(x)
                ]
                self.lists.append((name, cls, slice(places[0], places[-1] + 1), statics))
            case _ if _is_immutable(field):
                self.statics[name] = flatten.build(field, ())
            case _:
                self.has_plan = False


def _is_immutable(field: Structure) -> bool:
    is_tuple = field[0] == flatten.SEQUENCE and field[1] is not list
    return all(map(_is_immutable, field[2])) if is_tuple else field[0] == flatten.STATIC


def _untrained(structure: Structure) -> Iterable[int]:
    """Yield the places of the leaves that must not be differentiated."""
    match structure:
        case (flatten.NODE | flatten.SEQUENCE | flatten.MAPPING, *_, items):
            for item in items:
                yield from _untrained(item)
        case (flatten.CONSTANT, index):
            yield index
        case (flatten.VARIABLE, index, cls, metadata):
            if not issubclass(cls, Param) or dict(metadata)["frozen"]:
                yield index


# jit compares treedefs on each call, which takes no time if they are the same object.
_shared_treedef = functools.lru_cache(maxsize=4096)(_Treedef)


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else (*container,)


def _cached(module: Node) -> _Cache | None:
    """A module is frozen, but its lists are not, and `object.__setattr__` gets round that too."""
    try:
        cache: _Cache = module._cache
        if cache[2] != module.__dict__:
            return None
    except (AttributeError, TypeError, ValueError):  # It has none, or a changed array is compared.
        return None
    for container, items in cache[3]:
        if len(now := _items(container)) != len(items) or not all(map(is_, now, items)):
            return None
    return cache


def _walked(module: Node) -> _Cache:
    if (cache := _cached(module)) is not None and cache[4] is not None:
        return cache
    own = level = _Level(module)
    variables = {id(each): each for each in own.variables_below}
    ties: _Ties = ()
    if len(variables) < len(own.variables_below):
        with_aliases, ties = _split_ties(module, own.variables_below)
        level = _Level(with_aliases)
    treedef = _shared_treedef(level.structure, tuple([x.paths[0] for x in level.leaves]), ties)
    leaves = tuple([leaf.array for leaf in level.leaves])
    containers = (*own.containers, *_along_ties(module, ties))
    _set_cache(module, cache := (leaves, treedef, dict(vars(module)), containers, variables))
    return cache


def _flatten(module: Node) -> tuple[tuple[Any, ...], _Treedef]:
    return (_cached(module) or _walked(module))[:2]


def _flatten_with_keys(module: Node) -> tuple[list[tuple[Any, Any]], _Treedef]:
    leaves, treedef = _flatten(module)
    return list(zip(treedef.keys, leaves, strict=True)), treedef


def _unflatten(treedef: _Treedef, given: Iterable[Any]) -> Any:
    leaves = tuple(given)
    # Checked here and not on use, because an optimizer also decays what the loss never read.
    if treedef.untrained and (
        traced := [x for at in treedef.untrained if isinstance(x := leaves[at], Tracer)]
    ):
        _refuse_gradient([x for x in traced if is_float(x)])
    if treedef.has_plan and (module := _follow_plan(treedef, leaves)) is not None:
        return module
    module = flatten.build(treedef.structure, leaves)
    return _join_ties(module, treedef.ties) if treedef.ties else module


def _follow_plan(treedef: _Treedef, leaves: tuple[Any, ...]) -> Node | None:
    """Build the module and its cache, unless a tree map has put a Variable or an old module in."""
    fields = treedef.statics.copy()
    for name, index, cls, metadata in treedef.variables:
        if isinstance(leaves[index], Variable):
            return None
        variable: Any = _new(cls)
        fields[name] = variable
        _set(variable, "array", leaves[index])
        if metadata:
            vars(variable).update(metadata)
    containers: _Containers = ()
    if treedef.has_more_than_variables:
        if (found := _add_submodules(treedef, leaves, fields)) is None:
            return None
        containers = found
    module: Node = _new(treedef.cls)
    _set_fields(module, fields)
    if treedef.ties:
        if not _has_all_aliases(module, treedef.ties):
            return None
        for _, (first, *later) in treedef.ties:
            for path in later:
                module = _with_target(module, path, _part_at(module, first))
        containers += _along_ties(module, treedef.ties)
    _set_cache(module, (leaves, treedef, module.__dict__.copy(), containers, None))
    _set_is_new(module, True)
    return module


def _add_submodules(
    treedef: _Treedef, leaves: tuple[Any, ...], fields: dict[str, Any]
) -> _Containers | None:
    submodules, containers = [], []
    for name, number in treedef.aliases:
        fields[name] = Alias(number)
    for name, index in treedef.submodules:
        fields[name] = leaves[index]
        submodules.append(leaves[index])
    for name, cls, span, statics in treedef.lists:
        items = leaves[span]
        submodules += items
        for at, static in statics:
            items = (*items[:at], static, *items[at:])
        fields[name] = cls(items)
        containers.append((fields[name], items))
    for submodule in submodules:
        # One that has been a part of another module may share its Variables with anything.
        if getattr(submodule, "_is_new", None) is not True:
            return None
        _set_is_new(submodule, False)
        containers += submodule._cache[3]
    return tuple(containers)


def _split_ties(module: Node, variables: list[Any]) -> tuple[Node, _Ties]:
    tied = {each for each, count in Counter(map(id, variables)).items() if count > 1}
    # An enclosing module may have put aliases here already.
    first_number = 1 + max((x.number for x in variables if isinstance(x, Alias)), default=0)
    uses: dict[int, tuple[int, list[KeyPath]]] = {}

    def alias(variable: Any, path: KeyPath) -> Any:
        number, paths = uses.setdefault(id(variable), (first_number + len(uses), []))
        paths.append(path)
        return variable if len(paths) == 1 else Alias(number, variable)

    split = _swap_below(module, tied, alias)
    return split, tuple((number, tuple(paths)) for number, paths in uses.values())


def _along_ties(module: Node, ties: _Ties) -> _Containers:
    """JAX gets copies of what leads to an alias, so a change to an original must show."""
    leading = {path[:end] for _, paths in ties for path in paths[1:] for end in range(1, len(path))}
    parts = (_part_at(module, path) for path in leading)
    return tuple((x, _items(x)) for x in (vars(y) if isinstance(y, Node) else y for y in parts))


def _has_all_aliases(module: Node, ties: _Ties) -> bool:
    return all(
        isinstance(_part_at(module, first), Variable)
        and all(isinstance(x := _part_at(module, at), Alias) and x.number == number for at in later)
        for number, (first, *later) in ties
    )


def _with_target(value: Any, path: KeyPath, target: Variable) -> Any:
    if not path:
        value.target = target
        return target
    parts = [_with_target(x, path[1:], target) if at == path[0] else x for at, x in children(value)]
    return flatten.with_children(value, parts)


def _join_ties(module: Node, ties: _Ties) -> Any:
    """Join them after a tree map that may have moved or replaced any of their uses."""
    targets, moved = {}, {}
    for number, paths in ties:
        first, *later = (_part_at(module, path) for path in paths)
        targets[number] = first if isinstance(first, Variable | Alias) else None
        if targets[number] and any(isinstance(x, Variable) and x is not first for x in later):
            raise flatten.untie_error("A tree map", list(map(dotted, paths)))
        if targets[number] is None and isinstance(_part_at(module, paths[0][:-1]), Node):
            moved[number] = dotted(paths[0])

    def join(alias: Alias, path: KeyPath) -> Any:
        target = targets[alias.number] or alias.target
        if target is None and alias.number in moved:
            raise ValueError(
                f"A tree map moved {moved[alias.number]}, to which {dotted(path)} is tied. Use "
                "burnjax.map_modules, which follows ties."
            )
        return target or alias  # It stays where a map has made labels, say, of the first use.

    below = _Level(module).variables_below
    aliases = {id(x) for x in below if isinstance(x, Alias) and x.number in targets}
    return _swap_below(module, aliases, join)


def _swap_below(
    value: Any, wanted: set[int], change: Callable[[Any, KeyPath], Any], path: KeyPath = ()
) -> Any:
    """Change each use of the wanted Variables or aliases. What holds none keeps its identity."""
    if id(value) in wanted:
        return change(value, path)
    if path and isinstance(value, Node) and _walked(value)[4].keys().isdisjoint(wanted):
        return value
    parts = [_swap_below(part, wanted, change, (*path, name)) for name, part in children(value)]
    return flatten.with_children(value, parts)


def _part_at(value: Any, path: KeyPath) -> Any:
    for name in path:
        value = dict(children(value)).get(name)
    return value


@jax.custom_jvp
def _refuse_gradient(arrays: list[Array]) -> list[Array]:
    return arrays


def _refuse_gradient_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Any]]
) -> tuple[list[Array], list[Any]]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[0]):
        raise TypeError(
            "Cannot differentiate a whole module that holds State, constants or frozen Params: "
            "an optimizer would then update or decay them. Differentiate model.params() instead: "
            "`jax.grad(lambda params: loss(model.with_params(params)))(model.params())`."
        )
    return primals[0], tangents[0]


_refuse_gradient.defjvp(_refuse_gradient_jvp, symbolic_zeros=True)
