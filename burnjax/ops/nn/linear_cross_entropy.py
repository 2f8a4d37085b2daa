"""A linear layer and its cross-entropy together, a block of classes at a time."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from burnjax._utils.checks import check_choice
from burnjax.core.backend_registry import Autodiff, Backend, current_backend
from burnjax.core.sharding import TENSOR_AXIS
from burnjax.ops.base import kernels
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.kernels.cross_entropy import Head, LogSumExpStats
from burnjax.ops.base.mesh_axes import axes_for_batch, mesh_of, tensor_shards
from burnjax.ops.base.primitive import PrunedPrimitive
from burnjax.ops.nn.cross_entropy import Reduction, Targets, check_targets, cross_entropy
from burnjax.ops.tensor.arithmetic import add, div, mul, sub
from burnjax.ops.tensor.comparison import equal_elem
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.indexing import mask_fill, take
from burnjax.ops.tensor.matmul import linear, linear_operands, matmul
from burnjax.ops.tensor.reduction import sum, sum_dim, upcast_op
from burnjax.ops.tensor.shape import with_shape
from burnjax.ops.tensor.unary import exp, log


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    targets: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike = 0.0,
    pad_tokens: Sequence[int] = (),
    reduction: Reduction = "mean",
    dtype: DTypeLike | None = None,
    will_reduce: bool = False,
) -> Array:
    """Return `cross_entropy(linear(hidden, weight, bias), targets, ...)`, in less memory.

    Under the hand-written rules, both passes take the logits in blocks. On a GPU or TPU a block
    has up to 1 GiB. On a CPU it has at most 512 classes or 256 rows, unless the logits are few:
    no more than two million, or than the values of the weight.

    Args:
        hidden: `[..., features]`.
        weight: `[features, classes]`.
        targets: `[...]` class numbers.
        bias: `[classes]`.
        weights: As in `cross_entropy`, like `smoothing`, `pad_tokens` and `reduction`.
        dtype: That of the result, by default the inputs'. Sums are in at least float32.
        will_reduce: With `reduction="none"`, says that the losses will be summed or averaged with
            equal weights, or else that `weight` and `bias` get no gradient. It changes no result,
            and makes the backward pass faster if it is true.

    >>> loss = ops.linear_cross_entropy(jnp.ones((3, 8)), jnp.zeros((8, 2)), jnp.array([0, 1, 1]))
    >>> round(loss.item(), 4)
    0.6931
    """
    op = "linear_cross_entropy"
    check_choice(op, "reduction", reduction, get_args(Reduction))
    features, matrix, offsets = linear_operands(op, hidden, weight, bias)
    dtype = autocast_float32(features).dtype if dtype is None else dtype
    shape = (*features.shape[:-1], matrix.shape[1])
    checked = check_targets(op, shape, features.dtype, targets, weights, smoothing, pad_tokens)
    features = mask_fill(features, ~checked.counted[..., None], 0)  # Padding may hold a NaN.
    if not isinstance(current_backend(), Autodiff):
        options: Any = {"weights": weights, "smoothing": smoothing, "pad_tokens": pad_tokens}
        logits = upcast_op(linear(features, matrix, offsets))
        return cast(cross_entropy(logits, targets, reduction=reduction, **options), dtype)

    rows = with_shape(features, math.prod(shape[:-1]), matrix.shape[0])
    flat = checked._replace(labels=checked.labels.ravel(), counted=checked.counted.ravel())
    is_smoothed = not isinstance(smoothing, int | float) or smoothing != 0
    is_summed = will_reduce or reduction != "none"
    losses, mass = _row_losses(rows, matrix, offsets, flat, is_smoothed, is_summed)
    if reduction == "none":
        return cast(with_shape(losses, *shape[:-1]), dtype)
    total = sum(losses)
    if reduction == "mean":
        total = div(total, mask_fill(sum(mass), equal_elem(sum(mass), 0), 1))
    return cast(total, dtype)


def _row_losses(
    rows: Array,
    matrix: Array,
    bias: Array | None,
    targets: Targets,
    is_smoothed: bool,
    is_summed: bool,
) -> tuple[Array, Array]:
    """Return each row's loss, and the weight of its target."""
    classes, share = matrix.shape[1], targets.smoothing
    weights = jnp.ones(classes, share.dtype) if targets.weights is None else targets.weights
    labels = jnp.where(targets.counted, targets.labels, 0)
    mass = mask_fill(take(weights, labels, dim=0), ~targets.counted, 0)  # NaN if out of range.
    # What a sum of the losses makes the cotangent of each `log_total`.
    fixed_mass, fixed_share, fixed_weights = lax.stop_gradient((mass, share, weights))
    spread_mass = targets.counted * (fixed_share / classes * fixed_weights.sum())
    expected_cotangent = fixed_mass * (1 - fixed_share) + spread_mass
    shards = tensor_shards(mesh_of((rows, matrix)))
    if shards > 1 and classes % shards == 0:
        log_total, target_logit = _vocabulary_parallel(rows, matrix, bias, labels, shards)
    else:
        log_total, target_logit = _linear_logsumexp(
            rows, matrix, bias, labels, expected_cotangent if is_summed else None
        )
    losses = mul(mass, mask_fill(sub(log_total, target_logit), ~targets.counted, 0))
    if is_smoothed:
        # The weighted sum of a row's logits is linear in the row, so it needs no logits.
        logit_sum = matmul(upcast_op(rows), matmul(upcast_op(matrix), weights))
        if bias is not None:
            logit_sum = add(logit_sum, matmul(upcast_op(bias), weights))
        spread = mask_fill(sub(mul(log_total, sum(weights)), logit_sum), ~targets.counted, 0)
        # A bias of -inf makes the spread infinite, which a traced share of 0 must not pass on.
        spread = mask_fill(spread, (share == 0) & jnp.isinf(spread), 0)
        losses = add(mul(losses, sub(1, share)), mul(spread, div(share, classes)))
    return losses, mass


def _vocabulary_parallel(
    rows: Array, matrix: Array, bias: Array | None, labels: Array, shards: int
) -> tuple[Array, Array]:
    """Each device of the tensor axis takes its own classes, so only two numbers a row travel."""
    mesh, each = mesh_of((rows, matrix)), matrix.shape[1] // shards
    axes = axes_for_batch(mesh, len(rows))
    by_row, by_shard = PartitionSpec(axes or None), PartitionSpec(TENSOR_AXIS, axes or None)
    head = PartitionSpec(None, TENSOR_AXIS), None if bias is None else PartitionSpec(TENSOR_AXIS)
    log_totals, logits = jax.shard_map(
        lambda *arrays: [with_shape(x, 1, len(x)) for x in _linear_logsumexp(*arrays, None)],
        mesh=mesh,
        in_specs=(by_row, *head, by_row),
        out_specs=by_shard,
        axis_names={TENSOR_AXIS, *axes},
    )(rows, matrix, bias, labels % each)
    top = lax.stop_gradient(log_totals).max(0, keepdims=True)
    log_total = add(log(sum_dim(exp(sub(log_totals, top)), 0)), top)
    is_elsewhere = jnp.arange(shards)[:, None] != labels[None] // each
    logit = sum_dim(mask_fill(logits, is_elsewhere, 0), 0)
    return with_shape(log_total, len(rows)), with_shape(logit, len(rows))


def _linear_logsumexp_forward(
    backend: Backend,
    rows: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
    expected_cotangent: Array | None,
) -> tuple[tuple[Array, Array], Any]:
    """Return the log-sum-exp of each row's logits, and its target's logit."""
    # The transpose is free for a tied embedding, and each block is then one run of memory.
    head = Head(rows, weight.T, bias, labels)
    stats, precomputed = kernels.linear_logsumexp_fwd(backend, head, expected_cotangent)
    return (stats.row_max + jnp.log(stats.row_sum), stats.picked), (precomputed, head, stats)


def _linear_logsumexp_backward(
    backend: Backend, saved: tuple[Any, Head, LogSumExpStats], cotangents: tuple[Array, Array]
) -> tuple[Any, ...]:
    drows, dtable, dbias = kernels.linear_logsumexp_bwd(backend, *saved, cotangents)
    return drows, dtable.T, dbias, None, None


_linear_logsumexp = PrunedPrimitive(
    "linear_logsumexp", _linear_logsumexp_forward, _linear_logsumexp_backward
)
