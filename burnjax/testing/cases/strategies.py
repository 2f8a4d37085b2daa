"""Drawing shapes and values for a call.

An op's first call takes the first of every choice, so each list of choices begins with the one that
is the most likely to show a fault. Its other calls choose at random.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from burnjax import ops
from burnjax._utils.checks import FLOATS, Kinds, Shape
from burnjax.core.dtypes import kind_of

T = TypeVar("T")

SIDES = (3, 2, 4, 1, 5)


@dataclass(frozen=True)
class Input:
    """Marks an array as traced and differentiated. All other arguments are constants."""

    array: Any

    def __repr__(self) -> str:
        return repr(self.array)


@dataclass(frozen=True, repr=False)
class Call:
    name: str
    args: tuple[Any, ...]
    options: dict[str, Any]

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options.items())
        return f"{self.name}({', '.join([*map(repr, self.args), *options])})"

    @property
    def inputs(self) -> list[Any]:
        leaves = jax.tree.leaves((self.args, self.options))
        return [leaf.array for leaf in leaves if isinstance(leaf, Input)]

    def arguments(self, *inputs: Any) -> Any:
        """Return the arguments and the options, with `inputs` in the marked places."""
        given = iter(inputs)
        return jax.tree.map(
            lambda leaf: next(given) if isinstance(leaf, Input) else leaf, (self.args, self.options)
        )

    def function(self, *inputs: Any) -> Any:
        args, options = self.arguments(*inputs)
        return getattr(ops, self.name)(*args, **options)


class Draws:
    """The choices behind one call of the op `name`."""

    def __init__(self, name: str, dtype: str, sides: Sequence[int], seed: int, number: int) -> None:
        self.name, self.dtype, self.kind = name, jnp.dtype(dtype), kind_of(dtype)
        self.generator = np.random.default_rng([seed, number])
        self._sides, self._is_first = sides, number == 0

    def call(self, *args: Any, **options: Any) -> Call:
        return Call(self.name, args, options)

    def pick(self, *choices: T) -> T:
        return choices[0 if self._is_first else self.generator.integers(len(choices))]

    def maybe(self, value: T) -> T | None:
        return self.pick(value, None)

    def side(self, least: int = 0, turn: int = 0) -> int:
        """`turn` rotates the choices, so that the first shape has unequal sides."""
        return max(int(self.pick(*np.roll(self._sides, -turn))), least)

    def shape(self, *ranks: int, least: int = 0) -> Shape:
        return tuple(self.side(least, dim) for dim in range(self.pick(*ranks or (3, 2, 1, 4, 0))))

    def shape_and_dim(self, least: int = 0) -> tuple[Shape, int]:
        """`least` bounds the size of that dim alone."""
        shape = list(self.shape(3, 2, 1, 4))
        dim = self.pick(*range(1 - len(shape), len(shape)), -len(shape))
        shape[dim] = max(shape[dim], least)
        return tuple(shape), dim

    def thinned(self, shape: Shape, turn: int = 0) -> Shape:
        """Return a shape that broadcasts to `shape`. The first of turns 0 and 1 both stretch."""
        sides = [self.pick(*[side, 1][:: (-1) ** (dim + turn)]) for dim, side in enumerate(shape)]
        return tuple(sides[self.pick(turn, 1 - turn, len(shape)) :])

    def values(self, *shape: int, low: float = -2, high: float = 2) -> Input:
        """Floats are distinct and not round, so no finite difference meets a tie or a kink."""
        size = math.prod(shape)
        numbers: Any
        if self.kind == "float":
            cells = self.generator.permutation(size) + self.generator.uniform(0.2, 0.8, size)
            numbers = low + (high - low) * cells / max(size, 1)
        elif self.kind == "int":
            least = max(math.ceil(3 * low), np.iinfo(self.dtype).min)
            numbers = self.generator.integers(least, int(3 * high), size, endpoint=True)
        else:
            numbers = self.generator.integers(0, 2, size)
        return Input(numbers.reshape(shape).astype(self.dtype))

    def positive(self, *shape: int) -> Input:
        return self.values(*shape, low=0.2)

    def indices(self, length: int, *shape: int) -> Any:
        return self.generator.integers(0, length, shape, np.int32)

    def mask(self, *shape: int) -> Any:
        return np.asarray(self.generator.random(shape) < 0.4)

    def key(self) -> jax.Array:
        return jax.random.key(self.pick(0, 1, 2))


@dataclass(frozen=True)
class Case:
    draw: Callable[[Draws], Call]
    kinds: Kinds
    has_slope: bool  # Whether its gradient is the slope of a float result.
    reads_arrays: bool


CASES: dict[str, Case] = {}


def case(
    names: str, kinds: Kinds = FLOATS, *, has_slope: bool = True, reads_arrays: bool = True
) -> Callable[[Callable[[Draws], Call]], Callable[[Draws], Call]]:
    """Register a way to draw calls for the ops in `names`, whose inputs may be of `kinds`."""

    def register(draw: Callable[[Draws], Call]) -> Callable[[Draws], Call]:
        for name in names.split():
            CASES[name] = Case(draw, kinds, has_slope and reads_arrays, reads_arrays)
        return draw

    return register
