"""The gated delta rule, in chunks.

In a chunk that starts from the state S, each step is a row of Q, K and V. D[i, j] is the decay from
step j to step i, `a` is the decay from S to each step, and `e` that from each step to the last.

    A = beta * D * (K @ K.T)        below the diagonal
    U = inverse(I + A) @ (beta * (V - a * K @ S))
    Y = a * Q @ S + (D * (Q @ K.T)) @ U
    S = a[-1] * S + (e * K).T @ U

A row of U is what its step writes to the state. Only U and S need a loop over the chunks.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.kernels.general import delay, run_formula
from burnjax.ops.base.kernels.kernel import Kernel, block_size
from burnjax.ops.base.namespace import Namespace, XpArray

CHUNK, QK_EPSILON = 64, 1e-6


class DeltaRuleInputs(NamedTuple):
    """The last three are in at least float32."""

    query: Array  # `[batch, steps, key_heads, d_key]`, like the key.
    key: Array
    value: Array  # `[batch, steps, heads, d_value]`
    log_decay: Array  # `[batch, steps, heads]`, like beta.
    beta: Array
    state: Array | None  # `[batch, heads, d_key, d_value]`. None is zeros.


class _Chunks(NamedTuple):
    """Each is `[chunks, batch, key_heads, heads / key_heads or 1, steps, ...]`."""

    q: XpArray
    k: XpArray
    v: XpArray
    beta: XpArray
    a: XpArray
    e: XpArray
    decay: XpArray  # D
    overlap: XpArray  # A, without beta.
    inverse: XpArray
    scores: XpArray  # D * (Q @ K.T)


def _chunked(backend: Backend, x: Array, key_heads: int) -> Array:
    """Split `[batch, steps, heads, width]` as in `_Chunks`. A step of zeros changes no state."""
    (batch, steps, heads, width), size = x.shape, block_size(backend, CHUNK)
    size = max(min(size, steps), 1) if isinstance(steps, int) else size
    count = (steps + size - 1) // size
    x = jnp.pad(upcast(x), [(0, 0), (0, count * size - steps), (0, 0), (0, 0)])
    x = x.reshape(batch, count, size, key_heads, heads // key_heads, width)
    return x.transpose(1, 0, 3, 4, 2, 5)


def _unchunked(x: Array, like: Array) -> Array:
    count, batch, _, _, size, _ = x.shape
    x = x.transpose(1, 0, 4, 2, 3, 5).reshape(batch, count * size, *like.shape[2:])
    return x[:, : like.shape[1]].astype(like.dtype)


def _by_key_head(state: Array, key_heads: int) -> Array:
    return state.reshape(state.shape[0], key_heads, state.shape[1] // key_heads, *state.shape[2:])


def _row_sums(xp: Namespace, x: XpArray) -> XpArray:
    return xp.sum(x, axis=-1, keepdims=True)


def _inverse_norm(xp: Namespace, x: XpArray) -> XpArray:
    return 1 / xp.sqrt(_row_sums(xp, x * x) + QK_EPSILON)


def _places(xp: Namespace, x: XpArray) -> tuple[XpArray, XpArray]:
    """The row and the column of each entry of a `[steps, steps]` matrix."""
    steps = xp.arange(x.shape[-2])
    return steps[:, None], steps[None]


def _unit_lower_inverse(xp: Namespace, lower: XpArray) -> XpArray:
    """Invert `I + lower` on diagonal blocks that double. A power series would cancel badly."""
    i, j = _places(xp, lower)
    inverse, size = xp.where(i // 2 == j // 2, xp.astype(i == j, lower.dtype) - lower, 0), 2
    while size < lower.shape[-1]:
        corners = (i // size != j // size) & (i // (2 * size) == j // (2 * size))
        inverse, size = inverse - inverse @ xp.where(corners, lower, 0) @ inverse, 2 * size
    return inverse


def _within_chunks(xp: Namespace, *arrays: XpArray, scale: float, normalize: bool) -> _Chunks:
    q, k, v, g, beta = arrays
    if normalize:
        q, k = q * _inverse_norm(xp, q), k * _inverse_norm(xp, k)
    q, (i, j) = scale * q, _places(xp, g)
    # Each is a sum of its own. A difference of running sums would lose digits, and fail at -inf.
    decay = xp.where(i >= j, xp.exp(xp.cumulative_sum(xp.where(i > j, g, 0), axis=-2)), 0)
    a, e = xp.exp(xp.cumulative_sum(g, axis=-2)), decay[..., -1:, :].mT
    overlap, scores = xp.where(i > j, decay * (k @ k.mT), 0), xp.where(i >= j, q @ k.mT, 0) * decay
    inverse = _unit_lower_inverse(xp, beta * overlap)
    return _Chunks(q, k, v, beta, a, e, decay, overlap, inverse, scores)


def _advance(xp: Namespace, state: XpArray, c: _Chunks) -> tuple[XpArray, tuple[XpArray, ...]]:
    error = c.v - c.a * (c.k @ state)
    u = c.inverse @ (c.beta * error)
    return c.a[..., -1:, :] * state + c.k.mT @ (c.e * u), (error, u)


def _outputs(xp: Namespace, c: _Chunks, state: XpArray, u: XpArray) -> XpArray:
    return c.a * (c.q @ state) + c.scores @ u


def _start(backend: Backend, inputs: DeltaRuleInputs, **options: Any) -> tuple[Any, _Chunks, Array]:
    q, k, v, g, beta, state = inputs
    arrays = [_chunked(backend, x, k.shape[2]) for x in (q, k, v, g[..., None], beta[..., None])]
    if state is None:
        # Made from an input, so that it is sharded and varies as the inputs do.
        zeros = jnp.zeros_like(beta.sum(1))[..., None, None]
        state = jnp.broadcast_to(zeros, (*zeros.shape[:2], k.shape[3], v.shape[3]))
    chunks = run_formula(backend, _within_chunks, *arrays, **options)
    return arrays, chunks, _by_key_head(state, k.shape[2])


@Kernel
def delta_rule_fwd(
    backend: Backend, inputs: DeltaRuleInputs, scale: float, normalize: bool
) -> tuple[Array, Array]:
    """Return the output, in the value's shape and dtype, and the last state."""
    _, chunks, first = _start(backend, inputs, scale=scale, normalize=normalize)

    def step(state: Array, chunk: Any) -> tuple[Array, Array]:
        new, (_, u) = run_formula(backend, _advance, state, chunk)
        return new, run_formula(backend, _outputs, chunk, state, u)

    last, y = lax.scan(step, first, chunks)
    return _unchunked(y, inputs.value), lax.collapse(last, 1, 3)


def _advance_rule(xp: Namespace, dnew: XpArray, c: _Chunks, dy: XpArray) -> tuple[XpArray, XpArray]:
    """Return the cotangents of the old state, and of `beta * error`."""
    z = c.inverse.mT @ (c.scores.mT @ dy + c.e * (c.k @ dnew))
    return c.a[..., -1:, :] * dnew + c.q.mT @ (c.a * dy) - c.k.mT @ (c.a * c.beta * z), z


def _within_chunks_rule(
    xp: Namespace, c: _Chunks, *arrays: XpArray, scale: float, normalize: bool
) -> tuple[XpArray, ...]:
    given_q, given_k, state, error, u, dy, dnew, z = arrays
    (i, j), dv = _places(xp, u), c.beta * z
    dscores, dlower = xp.where(i >= j, dy @ u.mT, 0), xp.where(i > j, -(z @ u.mT), 0)
    dq_by_state, dk_by_state = c.a * (dy @ state.mT), -c.a * (dv @ state.mT)
    dk_by_new = c.e * (u @ dnew.mT)
    dqk, dkk = dscores * c.decay, dlower * c.beta * c.decay
    dq = xp.sum(dq_by_state + dqk @ c.k, axis=3, keepdims=True)
    dk = dk_by_state + dk_by_new + dqk.mT @ c.q + (dkk + dkk.mT) @ c.k
    dk = xp.sum(dk, axis=3, keepdims=True)
    dbeta = _row_sums(xp, z * error) + _row_sums(xp, dlower * c.overlap)

    # The cotangents of log(D) and log(a). The decay of step m is in D[i, j] for i >= m > j.
    is_last = i == u.shape[-2] - 1
    dlog_d = dscores * c.scores + dlower * c.beta * c.overlap
    dlog_d = dlog_d + xp.where(is_last, _row_sums(xp, dk_by_new * c.k).mT, 0)
    dlog_a = _row_sums(xp, dq_by_state * c.q + dk_by_state * c.k)
    kept = xp.sum(dnew * state, axis=(-2, -1), keepdims=True)
    dlog_a = dlog_a + xp.where(is_last, c.a * kept, 0)
    d_below, a_below = (
        xp.flip(xp.cumulative_sum(xp.flip(x, axis=-2), axis=-2), axis=-2) for x in (dlog_d, dlog_a)
    )
    dg = a_below + _row_sums(xp, xp.where(i > j, d_below, 0))

    if normalize:
        dq, dk = _normalize_rule(xp, given_q, dq), _normalize_rule(xp, given_k, dk)
    return scale * dq, dk, dv, dg, dbeta


def _normalize_rule(xp: Namespace, x: XpArray, dy: XpArray) -> XpArray:
    y = x * (inverse_norm := _inverse_norm(xp, x))
    return inverse_norm * (dy - y * _row_sums(xp, dy * y))


@Kernel
def delta_rule_bwd(
    backend: Backend,
    inputs: DeltaRuleInputs,
    dy: Array,
    dlast: Array,
    scale: float,
    normalize: bool,
) -> DeltaRuleInputs:
    """The gradients of `delta_rule_fwd`. The chunks' states are computed again, and not kept."""
    options, key_heads = {"scale": scale, "normalize": normalize}, inputs.key.shape[2]
    # Or XLA would share all of this with the forward pass, and hold it in between.
    inputs = DeltaRuleInputs._make([*(delay(backend, x, dy) for x in inputs[:5]), inputs.state])
    (q, k, *_), chunks, first = _start(backend, inputs, **options)
    dy = _chunked(backend, dy, key_heads)

    def step(state: Array, chunk: Any) -> tuple[Array, Any]:
        new, written = run_formula(backend, _advance, state, chunk)
        return new, (state, *written)

    def step_back(dnew: Array, each: Any) -> tuple[Array, Any]:
        dstate, z = run_formula(backend, _advance_rule, dnew, *each)
        return dstate, (dnew, z)

    _, forwards = lax.scan(step, first, chunks)
    dlast = _by_key_head(dlast, key_heads)
    dfirst, backwards = lax.scan(step_back, dlast, (chunks, dy), reverse=True)
    arrays = chunks, q, k, *forwards, dy, *backwards
    grads = run_formula(backend, _within_chunks_rule, *arrays, **options)
    dfirst = None if inputs.state is None else lax.collapse(dfirst, 1, 3)
    return DeltaRuleInputs._make([*map(_unchunked, grads, inputs[:5]), dfirst])
