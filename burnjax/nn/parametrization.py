"""Parametrizations: weights that are computed from other Params, as in LoRA and quantization."""

import abc
import dataclasses
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

import jax
from jax import Array
from jax.typing import DTypeLike

from burnjax import ops
from burnjax.core import Module, Param, named_modules
from burnjax.core.errors import suggest
from burnjax.core.flatten import FlatModule, children, dotted, with_children
from burnjax.core.layouts import layouts_of
from burnjax.core.param import Computed, autocast, shape_of, uncast
from burnjax.nn.config import M
from burnjax.ops._internal import grouped_linear, linear_transposed

T = TypeVar("T")
WeightLayout = Literal["row", "col"]


class Parametrization(Module, Computed):
    """A module in the place of a `Param`, which reads like one: `.value` is the weight.

    So every reader of the weight sees the same function, whether or not it calls the layer.
    Subclass it and define `compute`, as for PyTorch's `torch.nn.utils.parametrize`.

    >>> class Symmetric(nn.Parametrization):
    ...     half: bj.Param
    ...
    ...     def compute(self):
    ...         return self.half.array + self.half.array.T
    >>> layer = nn.Linear(Symmetric(bj.Param([[0.0, 1.0], [2.0, 0.0]])))
    >>> layer(jnp.ones(2)).tolist(), list(layer.params())
    ([3.0, 3.0], ['weight.half'])
    """

    @abc.abstractmethod
    def compute(self) -> Array:
        """Return the weight in its own dtype, which mixed precision may then cast."""

    @property
    def value(self) -> Array:
        """The weight, in the compute dtype if there is one."""
        return autocast(self.compute(), self)

    @property
    def compute_dtype(self) -> DTypeLike | None:
        """That of the Params inside."""
        dtypes = (getattr(part, "compute_dtype", None) for _, part in children(self))
        return next((dtype for dtype in dtypes if dtype is not None), None)

    # Shortcuts, for a subclass that need not form the whole weight.

    def _linear(self, x: Array, layout: WeightLayout) -> Array:
        return dense_linear(x, self.value, None, layout)

    def _grouped(self, x: Array, sizes: Array, layout: WeightLayout) -> Array:
        return grouped_linear(x, self.value, sizes, layout == "col")

    def _rows(self, indices: Array) -> Array:
        return ops.embedding(self.compute(), indices)

    def _split_along(self, dim: int) -> list[tuple[Any, int]]:
        """Return the parts that a split of the weight's dim -1 or -2 splits, each with its dim."""
        parts = (x for _, x in children(self) if isinstance(x, Param | Parametrization))
        return [(x, dim) for x in parts if shape_of(x) == self._shape]


def dense_linear(x: Array, matrix: Array, bias: Array | None, layout: WeightLayout) -> Array:
    return (ops.linear if layout == "row" else linear_transposed)(x, matrix, bias)


def linear(x: Array, weight: Any, bias: Array | None, layout: WeightLayout) -> Array:
    """Multiply by a Param or a Parametrization."""
    if not isinstance(weight, Parametrization):
        return dense_linear(x, weight.value, bias, layout)
    y = weight._linear(x, layout)
    return y if bias is None else ops.add(y, bias)


def grouped(x: Array, weight: Any, sizes: Array, layout: WeightLayout) -> Array:
    """Multiply each group of rows by its matrix of a Param or a Parametrization."""
    if isinstance(weight, Parametrization):
        return weight._grouped(x, sizes, layout)
    return grouped_linear(x, weight.value, sizes, layout == "col")


def rows(weight: Any, indices: Array) -> Array:
    """Look up rows of a Param or a Parametrization."""
    if isinstance(weight, Parametrization):
        return weight._rows(indices)
    return ops.embedding(uncast(weight), indices)


@dataclasses.dataclass(frozen=True)
class LayerWeight:
    id: str
    weight: Any
    output_dim: int  # Of one layer's weight.
    stack: tuple[int, ...]  # The leading dims of layers that are stacked for `scan`.


def for_each_layer(fn: Callable[..., T], stack: tuple[int, ...]) -> Callable[..., T]:
    """Map a function of one layer's arrays over the leading dims of a stack."""
    for _ in stack:
        fn = jax.vmap(fn)
    return fn


def matching_weights(
    caller: str, model: Module, layers: tuple[type[Module], ...], pattern: str | tuple[str, ...]
) -> list[LayerWeight]:
    """Find the weights of these kinds of layer whose id matches a glob. A tie is listed once."""
    patterns = [pattern] if isinstance(pattern, str) else list(pattern)
    weights = [
        LayerWeight(
            dotted((path, "weight") if path else ("weight",)),
            vars(layer)["weight"],
            int(getattr(layer, "layout", None) == "row"),
            shape_of(vars(layer)["weight"])[: -layouts_of(layer)["weight"].ndim],
        )
        for path, layer in named_modules(model).items()
        if isinstance(layer, layers)
    ]
    for each in patterns or [""]:
        if not any(fnmatchcase(x.id, each) for x in weights):
            kinds = " or ".join(kind.__name__ for kind in layers)
            raise ValueError(
                f"{caller} got the pattern {each!r}, which matches the weight of no {kinds} in "
                f"this {type(model).__name__}. " + suggest(each, [x.id for x in weights])
            )
    found: dict[int, LayerWeight] = {}
    for x in weights:
        if any(fnmatchcase(x.id, each) for each in patterns):
            found.setdefault(identity(x.weight), x)
    return list(found.values())


def with_weights(model: M, old: list[LayerWeight], new: list[Any]) -> M:
    """Replace each weight in all its places, so that ties hold."""
    replacements = {identity(x.weight): y for x, y in zip(old, new, strict=True)}
    return _map_weights(model, lambda weight: replacements.get(identity(weight), weight))


def map_parametrizations(model: M, change: Callable[[Any], Any]) -> M:
    """Pass each outermost Parametrization through `change`, once for all the places of a tie."""
    done: dict[int, Any] = {}

    def once(weight: Any) -> Any:
        if not isinstance(weight, Parametrization):
            return weight
        if identity(weight) not in done:
            done[identity(weight)] = change(weight)
        return done[identity(weight)]

    return _map_weights(model, once)


def _map_weights(value: M, change: Callable[[Any], Any]) -> M:
    if isinstance(value, Param | Parametrization):
        changed: M = change(value)
        return changed
    return with_children(value, [_map_weights(part, change) for _, part in children(value)])


def identity(weight: Any) -> int:
    """A tied Parametrization has a copy in each place, and these share their Params."""
    return id(FlatModule(weight).leaves[0].content)


def has_parametrizations(model: Module) -> bool:
    """Whether any weight is computed."""
    return any(isinstance(part, Parametrization) for part in named_modules(model).values())


def remove_parametrizations(model: M) -> M:
    """Return a model of plain Params that gives the same output, as an exporter needs.

    It merges LoRA's adapters, dequantizes, and removes weight norm and spectral norm.
    """

    def plain(weight: Parametrization) -> Param:
        return Param(weight.valid().compute(), frozen=not weight.params())

    return map_parametrizations(model, plain)
