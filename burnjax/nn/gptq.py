"""GPTQ: rounding a weight so that its layer's outputs change the least, on given inputs.

Each input's weights are rounded in turn, and those still to come make up for the error. The inputs
are those of the quantized model and the target is the float model's output, so a layer also makes
up for the errors of the layers before it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from burnjax import ops
from burnjax.core.dtypes import upcast

_DAMPING = 0.01  # Of the mean of the Hessian's diagonal.
_CORRECTION = 0.5  # Of the earlier layers' error. To undo it all would fit the batch's noise.
_COLUMNS = 32  # So many are rounded between two matrix products.
_PEAK_SHARES = tuple(x / 32 for x in range(26, 39))  # Of the range, for a block's largest weight.


class Moments(NamedTuple):
    """Of a layer's inputs `x` in the quantized model, and `exact` in the float one."""

    hessian: Array  # `x.T @ x`
    drift: Array  # `(exact - x).T @ x`


@jax.jit
def moments_of(x: Array, exact: Array) -> Moments:
    x, exact = (upcast(each).reshape(-1, each.shape[-1]) for each in (x, exact))
    return Moments(ops.matmul(x.T, x), ops.matmul((exact - x).T, x))


@functools.partial(jax.jit, static_argnames=("bits", "block"))
def gptq(matrix: Array, moments: Moments, bits: int, block: int) -> tuple[Array, Array]:
    """Return the levels of `[outputs, inputs]` as `[outputs, blocks, block]`, and the scales."""
    lacking, limit = -matrix.shape[1] % block, 2 ** (bits - 1)
    weight = jnp.pad(upcast(matrix), [(0, 0), (0, lacking)])
    hessian, drift = (jnp.pad(x, (0, lacking)) for x in moments)
    level = jnp.diag(hessian).mean()
    level = jnp.where(level > 0, level, 1)
    hessian, drift = hessian / level + _DAMPING * jnp.eye(len(hessian)), drift / level

    # The inputs that matter most come first, while there are the most others to make up for them.
    order = jnp.argsort(-jnp.diag(hessian))
    places = jnp.argsort(order)
    lower = jnp.linalg.cholesky(hessian[order[::-1]][:, order[::-1]])
    correction = cho_solve((lower, True), ops.matmul(weight, drift).T[order[::-1]])[::-1]
    target = weight.T[order] + _CORRECTION * correction
    upper = lower[::-1, ::-1]

    blocks = target[places].T.reshape(len(weight), -1, block)
    costs = jnp.square(jnp.diag(upper))[places].reshape(-1, block)
    scale = _best_scales(blocks, costs, limit).astype(matrix.dtype)
    steps = upcast(scale).T[order // block]
    levels = _round_in_turn(target, steps, upper.T / jnp.diag(upper)[:, None], limit)
    return levels[places].T.reshape(blocks.shape), scale


def _nearest(x: Array, step: Array, limit: int) -> Array:
    return jnp.where(step == 0, 0, jnp.round(x / step)).clip(-limit, limit - 1)


def _best_scales(blocks: Array, costs: Array, limit: int) -> Array:
    """`costs` weigh each input's squared error, by what the later ones cannot make up for."""
    high, low = blocks.max(2, keepdims=True), blocks.min(2, keepdims=True)
    peak = jnp.where(high > -low, high, low)
    scales = jnp.stack([peak / (-limit * share) for share in _PEAK_SHARES])

    def error(scale: Array) -> Array:
        return (costs[None] * jnp.square(_nearest(blocks, scale, limit) * scale - blocks)).sum(2)

    return jnp.take_along_axis(scales[..., 0], lax.map(error, scales).argmin(0)[None], 0)[0]


def _round_in_turn(target: Array, steps: Array, feedback: Array, limit: int) -> Array:
    """Round the rows of `[inputs, outputs]`. Row `i` first takes on `feedback[i] @ errors`."""
    count, lacking = len(target), -len(target) % _COLUMNS
    target, steps = (jnp.pad(x, [(0, lacking), (0, 0)]) for x in (target, steps))
    feedback = jnp.pad(feedback, (0, lacking))

    def round_run(errors: Array, start: Array) -> tuple[Array, Array]:
        own, step, rows = (
            lax.dynamic_slice_in_dim(x, start, _COLUMNS) for x in (target, steps, feedback)
        )
        near = lax.dynamic_slice_in_dim(rows, start, _COLUMNS, 1)
        moved = own + ops.matmul(rows, errors)

        def round_one(new: Array, i: Array) -> tuple[Array, Array]:
            levels = _nearest(moved[i] + (near[i][:, None] * new).sum(0), step[i], limit)
            return new.at[i].set(own[i] - levels * step[i]), levels

        new, levels = lax.scan(round_one, jnp.zeros_like(own), jnp.arange(_COLUMNS))
        return lax.dynamic_update_slice_in_dim(errors, new, start, 0), levels

    starts = jnp.arange(0, len(target), _COLUMNS)
    levels = lax.scan(round_run, jnp.zeros_like(target), starts)[1]
    return lax.collapse(levels, 0, 2)[:count]
