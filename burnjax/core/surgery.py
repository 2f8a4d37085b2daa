"""Model surgery: finding and replacing submodules."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from burnjax.core.errors import suggest
from burnjax.core.flatten import ARRAYS, FlatModule, KeyPath, children, dotted, with_children
from burnjax.core.module import Module
from burnjax.core.param import Variable
from burnjax.core.validation import check_ties_kept, validate

M = TypeVar("M", bound=Module)


def named_modules(model: Module) -> dict[str, Module]:
    """Return each module in `model` by its dotted path, parents first. `model` is under `""`.

    >>> model = nn.Sequential(nn.LinearConfig(2, 2).init(key), nn.Relu())
    >>> list(bj.named_modules(model))
    ['', 'layers.0', 'layers.1']
    """
    _check_model("named_modules", model)
    return {dotted(path): part for path, part in _parts(model) if isinstance(part, Module)}


def map_modules(fn: Callable[[str, Module], Any], model: Module, *, untie: bool = False) -> Any:
    """Return a copy of `model` in which each module is `fn(path, module)`, children first.

    Args:
        fn: Returns the module to put at `path`, which may be the one that it was given.
        model: The last that `fn` sees, under the path `""`.
        untie: Whether tied weights may come apart. Otherwise that raises.

    >>> model = nn.Sequential(nn.LinearConfig(2, 2).init(key), nn.Relu())
    >>> bj.map_modules(lambda path, x: nn.Gelu() if isinstance(x, nn.Relu) else x, model)[1]
    Gelu(approximate=False)
    """
    _check_model("map_modules", model)

    def change(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, Module):
            return value
        if not callable(new := fn(dotted(path), value)):
            raise TypeError(
                f"map_modules got {new!r:.60} from fn for {dotted(path)!r}, but expected a module "
                "or a function. To leave a module as it is, return it."
            )
        return new

    mapped = _map_parts(change, model, _rebuilt)
    if not untie:
        check_ties_kept("map_modules", model, mapped)
    return mapped


def replace_at(model: M, path: str, new: Any, *, untie: bool = False) -> M:
    """Return a copy of `model` with `new` in place of a module, a Param or any other field.

    Args:
        model: Stays as it is.
        path: Dotted, as `named_modules` and `params()` give them.
        new: An array that replaces a Param or a State becomes its value.
        untie: Whether tied weights may come apart. Otherwise a tied Param is replaced in all its
            places, and replacing a module that holds only some of them raises.

    >>> model = nn.Sequential(nn.LinearConfig(2, 2).init(key), nn.Dropout(0.5))
    >>> bj.replace_at(model, "layers.1.prob", 0.1)[1]
    Dropout(prob=0.1)
    """
    _check_model("replace_at", model)
    parts = {dotted(keys): (keys, part) for keys, part in _parts(model)}
    if path not in parts:
        raise ValueError(
            f"replace_at got the path {path!r}, which this {type(model).__name__} lacks. "
            + suggest(path, filter(None, parts))
        )
    keys, old = parts[path]
    places = [keys]
    if isinstance(old, Variable):
        new = old.replace(array=new) if isinstance(new, ARRAYS) else new
        if not untie:
            places = next(x.paths for x in FlatModule(model).leaves if x.content is old)
    changed: M = _map_parts(lambda at, part: new if at in places else part, model, _rebuilt)
    if not untie:
        check_ties_kept("replace_at", model, changed)
    return changed


def with_forwards(model: M, wrap: Callable[[str, Module], Callable[..., Any] | None]) -> M:
    """Return a copy in which each module's `forward` is `wrap(path, module)`, unless that is None.

    The copy is for calling at once: a JAX transform, or a change such as `valid()`, undoes this.
    """

    def change(path: KeyPath, value: Any) -> Any:
        if isinstance(value, Module) and (forward := wrap(dotted(path), value)):
            value = copy.copy(value)
            vars(value)["forward"] = forward
        return value

    wrapped: M = _map_parts(change, model, with_children)
    return wrapped


def _parts(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    for name, part in children(value):
        yield from _parts(part, (*path, name))


def _map_parts(
    fn: Callable[[KeyPath, Any], Any], value: Any, rebuild: Callable[..., Any], path: KeyPath = ()
) -> Any:
    """Replace each part by `fn(path, part)`, children first."""
    parts = [_map_parts(fn, part, rebuild, (*path, name)) for name, part in children(value)]
    return fn(path, rebuild(value, parts))


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    rebuilt = with_children(value, parts)
    if rebuilt is not value and isinstance(rebuilt, Module):
        validate(rebuilt)
    return rebuilt


def _check_model(caller: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{caller} got a {type(model).__name__} as model, but expected a module.")
