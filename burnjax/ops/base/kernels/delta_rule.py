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

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.core.static import Static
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
    w: XpArray  # U is a constant less W @ S.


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
    return _Chunks(q, k, v, beta, a, e, decay, overlap, inverse, scores, inverse @ (beta * a * k))


class Recurrence(NamedTuple):
    """Each chunk has `u = offset - read @ S`, and then `S = decay * S + write.T @ u + inflow`."""

    first: Array  # S, `[batch, heads, d_key, d_value]`
    offset: Array  # `[chunks, batch, heads, steps, d_value]`
    read: Array  # `[chunks, batch, heads, steps, d_key]`, like `write`.
    write: Array
    decay: Array  # `[chunks, batch, heads, 1, 1]`
    inflow: Array | None  # `[chunks, batch, heads, d_key, d_value]`
    reverse: Static[bool]  # Whether it goes from the last chunk to the first.


def _advance(xp: Namespace, state: XpArray, *chunk: XpArray) -> tuple[XpArray, XpArray]:
    offset, read, write, decay, inflow = chunk
    u = offset - read @ state
    state = decay * state + write.mT @ u
    return state if inflow is None else state + inflow, u


@Kernel
def chunk_recurrence(backend: Backend, recurrence: Recurrence) -> tuple[Array, Array, Array]:
    """Return the state that each chunk begins with, each chunk's `u`, and the last state."""

    def step(state: Array, chunk: Any) -> tuple[Array, Any]:
        new, u = run_formula(backend, _advance, state, *chunk)
        return new, (state, u)

    first, *chunks, reverse = recurrence
    last, each = lax.scan(step, first, chunks, reverse=reverse.value)
    return each[0], each[1], last


def _looped(backend: Backend, first: Array, terms: Any, reverse: bool) -> tuple[Array, ...]:
    """`chunk_recurrence`, for arrays whose heads are split as in `_Chunks`."""
    joined = jax.tree.map(lambda x: lax.collapse(x, 2, 4), terms)
    *each, last = chunk_recurrence(backend, Recurrence._make([first, *joined, Static(reverse)]))
    return *(x.reshape(*terms[0].shape[:4], *x.shape[3:]) for x in each), last


def _forward_terms(xp: Namespace, c: _Chunks) -> tuple[XpArray, ...]:
    return c.inverse @ (c.beta * c.v), c.w, c.e * c.k, c.a[..., -1:, :], None


def _forward(backend: Backend, inputs: DeltaRuleInputs, **options: Any) -> tuple[Any, ...]:
    q, k, v, g, beta, first = inputs
    arrays = [_chunked(backend, x, k.shape[2]) for x in (q, k, v, g[..., None], beta[..., None])]
    if first is None:
        # Made from an input, so that it is sharded and varies as the inputs do.
        zeros = jnp.zeros_like(beta.sum(1))[..., None, None]
        first = jnp.broadcast_to(zeros, (*zeros.shape[:2], k.shape[3], v.shape[3]))
    chunks = run_formula(backend, _within_chunks, *arrays, **options)
    terms = run_formula(backend, _forward_terms, chunks)
    return arrays, chunks, *_looped(backend, first, terms, reverse=False)


def _outputs(xp: Namespace, c: _Chunks, state: XpArray, u: XpArray) -> XpArray:
    return c.a * (c.q @ state) + c.scores @ u


@Kernel
def delta_rule_fwd(
    backend: Backend, inputs: DeltaRuleInputs, scale: float, normalize: bool
) -> tuple[Array, Array]:
    """Return the output, in the value's shape and dtype, and the last state."""
    _, chunks, states, u, last = _forward(backend, inputs, scale=scale, normalize=normalize)
    return _unchunked(run_formula(backend, _outputs, chunks, states, u), inputs.value), last


def _backward_terms(xp: Namespace, c: _Chunks, dy: XpArray) -> tuple[XpArray, ...]:
    """The cotangents of U and S follow a recurrence of the same form, from the last chunk on."""
    return c.scores.mT @ dy, -c.e * c.k, -c.w, c.a[..., -1:, :], c.q.mT @ (c.a * dy)


def _within_chunks_rule(
    xp: Namespace, c: _Chunks, *arrays: XpArray, scale: float, normalize: bool
) -> tuple[XpArray, ...]:
    given_q, given_k, state, u, dy, dnew, du = arrays
    (i, j), z = _places(xp, u), c.inverse.mT @ du  # The cotangent of what the inverse multiplies.
    dscores, dlower = xp.where(i >= j, dy @ u.mT, 0), xp.where(i > j, -(z @ u.mT), 0)
    dq_by_state, z_by_state = c.a * (dy @ state.mT), -c.a * (z @ state.mT)
    dk_by_state, dk_by_new = c.beta * z_by_state, c.e * (u @ dnew.mT)
    dqk, dkk = dscores * c.decay, dlower * c.beta * c.decay
    dq = xp.sum(dq_by_state + dqk @ c.k, axis=3, keepdims=True)
    dk = dk_by_state + dk_by_new + dqk.mT @ c.q + (dkk + dkk.mT) @ c.k
    dk = xp.sum(dk, axis=3, keepdims=True)
    dbeta = sum(_row_sums(xp, x) for x in (z * c.v, z_by_state * c.k, dlower * c.overlap))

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
    return scale * dq, dk, c.beta * z, dg, dbeta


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
    (q, k, *_), chunks, states, u, _ = _forward(backend, inputs, **options)
    dy = _chunked(backend, dy, key_heads)
    terms = run_formula(backend, _backward_terms, chunks, dy)
    dnew, du, dfirst = _looped(backend, dlast, terms, reverse=True)
    arrays = chunks, q, k, states, u, dy, dnew, du
    grads = run_formula(backend, _within_chunks_rule, *arrays, **options)
    dstate = None if inputs.state is None else dfirst
    return DeltaRuleInputs._make([*map(_unchunked, grads, inputs[:5]), dstate])
