"""Running a function with its gradients, and saying where two results part."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax.core.dtypes import describe, is_float

Function = Callable[..., Any]

QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):  # Later versions have no such choice.
    QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False


def compiled(function: Function) -> Function:
    """Jit for few calls on small arrays, where compiling is all the cost."""
    return jax.jit(function, compiler_options=QUICK_COMPILE)


def float_leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def uneven_like(arrays: Sequence[Any], seed: int = 0) -> list[Any]:
    """Draw cotangents. Constant ones would hide a wrong sign or scale in a softmax or a norm."""
    generator = np.random.default_rng(seed)
    return [np.asarray(generator.standard_normal(each.shape)).astype(each.dtype) for each in arrays]


def value_and_gradients(function: Function, *inputs: Any) -> tuple[Any, list[Array]]:
    """Return the output, and the gradient of each input under `uneven_like` cotangents."""

    def floats_first(*inputs: Any) -> tuple[list[Any], Any]:
        output = function(*inputs)
        return float_leaves(output), output

    if not inputs or not all(map(is_float, inputs)):
        return function(*inputs), []
    floats, backward, output = jax.vjp(floats_first, *inputs, has_aux=True)
    return output, list(backward(list(map(jnp.asarray, uneven_like(floats))))) if floats else []


def assert_close(what: str, actual: Any, expected: Any, source: str, tolerance: float) -> None:
    """Compare two trees in shape, dtype and value. A NaN or an infinity matches only its like."""
    ours, theirs = jax.tree.leaves(actual), jax.tree.leaves(expected)
    if list(map(describe, ours)) != list(map(describe, theirs)):
        raise AssertionError(
            f"{what} is {', '.join(map(describe, ours))}, but {source} gives "
            f"{', '.join(map(describe, theirs))}."
        )
    for number, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        wrong = _mismatches(np.asarray(got), np.asarray(wanted), tolerance)
        if len(wrong):
            at, part = tuple(wrong[0].tolist()), f" (part {number})" if len(ours) > 1 else ""
            raise AssertionError(
                f"{what}{part} is {np.asarray(got)[at]} at {list(at)}, but {source} gives "
                f"{np.asarray(wanted)[at]}. They part at {len(wrong)} of {got.size} values."
            )


def _mismatches(got: Any, wanted: Any, tolerance: float) -> Any:
    if not is_float(wanted):
        return np.argwhere(got != wanted)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    # Terms of about 1 that cancel leave their rounding behind, so the scale has a floor.
    return np.argwhere(~np.isclose(got, wanted, 0, tolerance * max(scale, 1), equal_nan=True))
