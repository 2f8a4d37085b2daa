"""Checking a backward rule against a reference and against finite differences."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from burnjax.core.backend_registry import backend
from burnjax.core.dtypes import describe, is_float
from burnjax.testing.assertions import (
    Function,
    assert_close,
    compiled,
    float_leaves,
    uneven_like,
    value_and_gradients,
)

_STEP = 1e-6
_ROUNDING = 16 * np.finfo(np.float64).eps


def check_gradients(
    fn: Function, *args: Any, reference: Function | None = None, tolerance: float = 1e-6
) -> None:
    """Raise an `AssertionError` that says where the gradient of `fn(*args)` is wrong.

    Each float array in `args`, which may be pytrees, is differentiated in float64 under an uneven
    cotangent. The result is compared with that of `reference(*args)` (by default `fn`) on the
    reference backend, and then with finite differences, for which `args` must avoid kinks.
    """
    paths, treedef = jax.tree.flatten_with_path(args)
    found = {
        at: f"args{jax.tree_util.keystr(path)}" for at, (path, x) in enumerate(paths) if is_float(x)
    }
    if not found:
        raise ValueError("check_gradients got no float array in args. Pass numbers as np.array(x).")

    def call(function: Function, *inputs: Any) -> Any:
        given = dict(zip(found, inputs, strict=True))
        leaves = [given.get(at, x) for at, (_, x) in enumerate(paths)]
        return function(*jax.tree.unflatten(treedef, leaves))

    def both(*inputs: Any) -> Any:
        with backend("reference"):
            expected = value_and_gradients(functools.partial(call, reference or fn), *inputs)
        return value_and_gradients(functools.partial(call, fn), *inputs), expected

    with jax.enable_x64(True):
        inputs, run = [np.asarray(paths[at][1], np.float64) for at in found], compiled(both)
        (output, gradients), (expected, expected_gradients) = run(*inputs)
        _check_output(output)
        assert_close("The output", output, expected, "the reference", tolerance)
        for at, name in enumerate(found.values()):

            def moved(step: Any, at: int = at) -> Any:
                return run(*inputs[:at], inputs[at] + step, *inputs[at + 1 :])[0][0]

            what = f"The gradient of {name}"
            assert_close(what, gradients[at], expected_gradients[at], "the reference", tolerance)
            _check_slope(what, np.asarray(gradients[at]), moved, tolerance)


def _check_output(output: Any) -> None:
    floats = float_leaves(output)
    if not floats or any(each.dtype != np.float64 for each in floats):
        raise ValueError(
            f"check_gradients got {', '.join(map(describe, jax.tree.leaves(output))) or 'nothing'} "
            "from fn, but expected float64 for float64 arguments. Let fn keep its input's dtype."
        )


def _check_slope(what: str, gradient: Any, moved: Callable[[Any], Any], tolerance: float) -> None:
    """Compare along one random direction. If that fails, bisect it down to one value."""
    direction = np.random.default_rng(1).standard_normal(gradient.size)

    def slopes(cells: range) -> tuple[float, float, float]:
        step = np.zeros(gradient.size)
        step[cells] = direction[cells] * _STEP
        ahead, behind = (_terms(moved(side * step.reshape(gradient.shape))) for side in (1, -1))
        terms = gradient.ravel()[cells] * direction[cells]
        slack = tolerance * np.linalg.norm(terms) + _ROUNDING * (1 + np.abs(ahead).sum()) / _STEP
        return terms.sum(), (ahead - behind).sum() / (2 * _STEP), slack

    def excess(cells: range) -> float:
        claimed, measured, slack = slopes(cells)
        return float(np.nan_to_num(abs(claimed - measured) / slack, nan=np.inf))

    cells = range(gradient.size)
    if not cells or excess(cells) <= 1:
        return
    while len(cells) > 1:
        cells = max(cells[: len(cells) // 2], cells[len(cells) // 2 :], key=excess)
    claimed, measured, _ = np.array(slopes(cells)) / direction[cells[0]]
    at = [int(index) for index in np.unravel_index(cells[0], gradient.shape)]
    raise AssertionError(
        f"{what} is {claimed:.9g} at {at}, but finite differences give {measured:.9g}."
    )


def _terms(output: Any) -> Any:
    """The terms of the sum that `value_and_gradients` differentiates. An infinity has no slope."""
    floats = list(map(np.asarray, float_leaves(output)))
    terms = np.concatenate(
        [np.ravel(y * dy) for y, dy in zip(floats, uneven_like(floats), strict=True)]
    )
    return np.where(np.isinf(terms), 0, terms)
