"""Running a foreign call on each device's own rows and heads. XLA would gather them all."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from burnjax.core.sharding import TENSOR_AXIS
from burnjax.ops.base.mesh_axes import mesh_of
from burnjax.ops.base.primitive import vary_alike

_ROWS, _HEADS = "rh"


class Split(NamedTuple):
    """Prefixes of a kernel's arguments and results, whose strings have a letter for each dim.

    `r` is rows, `h` is heads or outputs, and `.` stays whole. So does a dim of size 1, and an array
    of another rank. A result is summed over the devices that share a dim which it lacks.
    """

    arguments: Any
    results: Any


def on_each_device(run: Callable[..., Any], split: Split, *args: Any) -> Any:
    mesh = mesh_of(args)
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    names = [name for name, kind in kinds if kind == AxisType.Auto]
    if math.prod(mesh.shape[name] for name in names) == 1:
        return run(*args)
    arguments = _letters(split.arguments, args)
    results = _letters(split.results, jax.eval_shape(run, *args))
    axes = _assigned(mesh, names, arguments, args)

    def spec(letters: str) -> PartitionSpec:
        return PartitionSpec(*(axes.get(letter) or None for letter in letters))

    def summed(letters: str, x: Array) -> Array:
        lacking = tuple(name for letter in axes if letter not in letters for name in axes[letter])
        return lax.psum(x, lacking) if lacking else x

    return jax.shard_map(
        lambda *args: jax.tree.map(summed, results, run(*vary_alike(args))),
        mesh=mesh,
        in_specs=jax.tree.map(spec, arguments),
        out_specs=jax.tree.map(spec, results),
        axis_names=set(names),
    )(*args)


def _letters(prefix: Any, tree: Any) -> Any:
    """Give each array its own string."""

    def fitted(letters: str, x: Array) -> str:
        if len(letters) != x.ndim:
            return "." * x.ndim
        return "".join(letter if n > 1 else "." for letter, n in zip(letters, x.shape, strict=True))

    return jax.tree.map(
        lambda each, part: jax.tree.map(lambda x: fitted(each, x), part), prefix, tree
    )


def _assigned(
    mesh: AbstractMesh, names: list[str], letters: Any, args: Any
) -> dict[str, tuple[str, ...]]:
    """Choose the mesh axes of the rows and the heads. A mismatch is correct, and only reshards."""
    arrays = zip(jax.tree.leaves(letters), jax.tree.leaves(args), strict=True)
    dims = [dim for each, x in arrays for dim in zip(each, x.shape, strict=True)]
    left = {x: math.gcd(*(n for letter, n in dims if letter == x)) or 1 for x in (_ROWS, _HEADS)}
    axes: dict[str, tuple[str, ...]] = {_ROWS: (), _HEADS: ()}
    for name in names:
        for letter in (_HEADS, _ROWS) if name == TENSOR_AXIS else (_ROWS, _HEADS):
            if mesh.shape[name] > 1 and left[letter] % mesh.shape[name] == 0:
                axes[letter] += (name,)
                left[letter] //= mesh.shape[name]
                break
    return axes
