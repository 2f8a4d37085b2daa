"""Each op in PyTorch, under burnjax's signature: an oracle that shares no code with the package."""

import itertools
import math
import operator

import torch
from torch.nn import functional as nnf


def padded(x, padding, value=0.0):
    pairs = [(padding, padding)] * (x.ndim - 2) if isinstance(padding, int) else padding
    return nnf.pad(x, [side for pair in pairs[::-1] for side in pair], value=value)


def conv(x, weight, bias, *, padding, **options):
    return getattr(nnf, f"conv{x.ndim - 2}d")(padded(x, padding), weight, bias, **options)


def conv_transpose(x, weight, bias, *, padding, padding_out, **options):
    y = getattr(nnf, f"conv_transpose{x.ndim - 2}d")(
        x, weight, bias, output_padding=padding_out, **options
    )
    return padded(y, [(-before, -after) for before, after in padding])


def overhang(x, kernel, stride, padding, dilation, ceil_mode):
    """PyTorch's rule for the output's size, for the paddings that its pools refuse too."""
    pairs = [(padding, padding)] * (x.ndim - 2) if isinstance(padding, int) else padding
    extra = []
    for n, k, s, d, (before, after) in zip(
        x.shape[2:], kernel, stride, dilation, pairs, strict=True
    ):
        slack = before + n + after - d * (k - 1) - 1
        start = math.ceil(slack / s) * s
        extra.append((0, (start - s * (start >= before + n) - slack) * ceil_mode))
    return extra


def max_pool_with_indices(x, kernel, *, stride, padding, dilation, ceil_mode):
    stride, wide = stride or kernel, padded(x, padding, -math.inf)
    extra = overhang(x, kernel, stride, padding, dilation, ceil_mode)
    pool = getattr(nnf, f"max_pool{x.ndim - 2}d")
    y, at = pool(padded(wide, extra, -math.inf), kernel, stride, 0, dilation, return_indices=True)
    numbers = torch.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    y = torch.where(y == -math.inf, -math.inf, y)
    return y, padded(padded(numbers, padding, -1), extra, -1).ravel()[at]


def avg_pool(x, kernel, *, stride, padding, count_include_pad, ceil_mode):
    stride, counted = stride or kernel, padded(torch.ones_like(x), padding, count_include_pad * 1.0)
    extra = overhang(x, kernel, stride, padding, [1] * len(kernel), ceil_mode)
    pool = getattr(nnf, f"avg_pool{x.ndim - 2}d")
    sums, cells = (pool(padded(y, extra), kernel, stride) for y in (padded(x, padding), counted))
    return sums / torch.where(cells == 0, 1, cells)


def interpolate(x, size, *, mode, align_corners):
    if mode != "lanczos3":
        corners = None if mode.startswith("nearest") else align_corners
        return nnf.interpolate(x, size, mode=mode.replace("_", "-"), align_corners=corners)
    for out in size:  # PyTorch has no such mode, so this is the formula.
        n, i = x.shape[2], torch.arange(out, dtype=x.dtype)
        source = i * (n - 1) / max(out - 1, 1) if align_corners else (i + 0.5) * n / out - 0.5
        distance = source - torch.arange(n)[:, None]
        weights = distance.sinc() * (distance / 3).sinc() * (distance.abs() < 3)
        x = x.mT @ (weights / weights.sum(0))
    return x


def fold(x, size, kernel, *, padding, **options):
    whole = [length + sum(sides) for length, sides in zip(size, padding, strict=True)]
    y = nnf.fold(x.double(), whole, kernel, **options).to(x.dtype)
    return padded(y, [(-before, -after) for before, after in padding])


def deform_conv(x, offset, weight, mask, bias, *, weight_groups, offset_groups, **options):
    """A 1x1 convolution for each tap. The layer is compared with torchvision's own."""
    x, (_, _, *kernel) = padded(x, options.pop("padding")), weight.shape
    (batch, channels, height, width), size = x.shape, offset.shape[2:]
    cells = torch.cartesian_prod(torch.arange(height), torch.arange(width)).T.to(x.dtype)
    unmoved = nnf.unfold(cells.reshape(1, 2, height, width), kernel, **options)
    points = unmoved.reshape(2, -1, *size).movedim(0, 1) + offset.reshape(
        batch * offset_groups, -1, 2, *size
    )
    grids = (2 * points.movedim(2, -1) + 1) / torch.tensor([height, width]) - 1
    groups, y = x.reshape(batch * offset_groups, -1, height, width), 0
    for tap, grid in enumerate(grids.flip(-1).unbind(1)):
        read = nnf.grid_sample(groups, grid, align_corners=False)
        if mask is not None:
            read = read * mask.reshape(len(groups), -1, 1, *size)[:, tap]
        filters = weight.flatten(2)[..., tap, None, None]
        y = y + nnf.conv2d(read.reshape(batch, channels, *size), filters, groups=weight_groups)
    return y if bias is None else y + bias[:, None, None]


def rnnt(logits, targets, logit_lengths, target_lengths, *, blank, fused_log_softmax):
    """Every alignment, one by one. torchaudio's has no float64, and is in test_losses.py."""
    log_probs, losses = logits.log_softmax(3) if fused_log_softmax else logits, []
    rows = zip(log_probs, targets, logit_lengths.tolist(), target_lengths.tolist(), strict=True)
    for row, labels, steps, count in rows:
        scores = []
        for label_moves in itertools.combinations(range(steps - 1 + count), count):
            is_label = torch.isin(torch.arange(steps + count), torch.tensor(label_moves))
            emitted = is_label.cumsum(0) - is_label.long()
            classes = torch.where(is_label, nnf.pad(labels, (0, 1))[emitted], blank)
            scores.append(row[torch.arange(steps + count) - emitted, emitted, classes].sum())
        losses.append(-torch.stack(scores).logsumexp(0))
    return torch.stack(losses)


def scatter(x, dim, indices, values, update):
    if indices.ndim < x.ndim:
        indices = indices.reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).expand(values.shape)
    if update != "assign":
        reduce = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}[update]
        return x.scatter_reduce(dim, indices, values, reduce)
    for at, value in zip(indices.split(1, dim), values.split(1, dim), strict=True):
        x = x.scatter(dim, at, value)  # In turn, since PyTorch leaves repeats undefined.
    return x


def quiet_softmax(x, dim):
    return x.exp() / (1 + x.exp().sum(dim, True))


def with_epsilon(norm):
    """PyTorch's norms take no tensor for epsilon, but scaling the input has the same effect."""
    return lambda x, *args: norm(x / args[-1].sqrt(), *args[:-1], 1.0)


def group_norm(x, groups, gamma, beta, epsilon):
    gamma = torch.ones(x.shape[1], dtype=x.dtype) if gamma is None else gamma
    return torch.group_norm(x, groups, gamma, beta, epsilon)


def batch_norm(x, gamma, beta, epsilon, *, rows):
    dims, real = [0, *range(2, x.ndim)], x if rows is None else x[rows]
    variance, mean = torch.var_mean(real, dims, correction=0)
    if rows is None and x.numel() > x.shape[1]:
        y = nnf.batch_norm(x / epsilon.sqrt(), None, None, gamma, beta, True, eps=1.0)
    else:
        y = ((x.movedim(1, -1) - mean) / (variance + epsilon).sqrt() * gamma + beta).movedim(-1, 1)
    return y, mean, variance


def attention(q, k, v, mask, bias, *, scale, softcap, is_causal, quiet_softmax, **rest):
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    queries, keys = q.shape[2], k.shape[2]
    added = torch.zeros(*q.shape[:3], keys, dtype=q.dtype) + (0 if bias is None else bias)
    if softcap is not None:
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
        added = added + softcap * (scores / softcap).tanh() - scores
    if is_causal:
        added = added.masked_fill(torch.ones(queries, keys).triu(keys - queries + 1) > 0, -math.inf)
    if rest["window"] is not None:
        distances = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        added = added.masked_fill(distances.abs() >= rest["window"], -math.inf)
    if (ids := rest["segment_ids"]) is not None:
        runs = (ids != ids.roll(1, 1)).cumsum(1)
        added = added.masked_fill((runs[:, :, None] != runs[:, None])[:, None], -math.inf)
    if mask is not None:
        added = added.masked_fill(mask, -math.inf)
    if quiet_softmax:  # One more key, with a score and a value of 0.
        k, v, added = nnf.pad(k, (0, 0, 0, 1)), nnf.pad(v, (0, 0, 0, 1)), nnf.pad(added, (0, 1))
    return nnf.scaled_dot_product_attention(q, k, v, added, scale=1.0, enable_gqa=True)


def gated_delta_rule(q, k, v, g, beta, state, *, scale, normalize_qk, mask_pad, segment_ids):
    """A step at a time, for each row."""
    if normalize_qk:
        q, k = (x * (x.square().sum(3, True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], 2) for x in (q, k))
    y, last = torch.zeros_like(v), []
    for row in range(len(v)):
        s = v.new_zeros(*k.shape[2:], v.shape[3]) if state is None else state[row]
        seen = None  # The last real step.
        for t in range(v.shape[1]):
            if mask_pad is not None and mask_pad[row, t]:
                continue
            if segment_ids is not None and seen is not None:
                s = s * (segment_ids[row, seen : t + 1] == segment_ids[row, t]).all()
            s, key, seen = s * g[row, t, :, None, None].exp(), k[row, t, :, :, None], t
            s = s + beta[row, t, :, None, None] * key * (v[row, t, :, None] - key.mT @ s)
            y[row, t] = (q[row, t, :, None] @ s)[:, 0]
        last.append(s)
    return y * (q.shape[3] ** -0.5 if scale is None else scale), torch.stack(last)


def cross_entropy(logits, targets, *, weights, smoothing, pad_tokens, reduction):
    ignored = torch.isin(targets, torch.tensor(pad_tokens))
    options = {"weight": None if weights is None else weights.detach(), "reduction": reduction}
    flat = logits.reshape(-1, logits.shape[-1]), targets.masked_fill(ignored, -100).ravel()
    if ignored.all() and reduction == "mean":  # PyTorch gives NaN.
        options["reduction"] = "sum"
    sharp, flattened = (nnf.cross_entropy(*flat, label_smoothing=s, **options) for s in (0.0, 1.0))
    loss = (1 - smoothing) * sharp + smoothing * flattened
    return loss.reshape(targets.shape) if reduction == "none" else loss


def grouped_matmul(x, weight, group_sizes):
    *groups, rest = x.split([*group_sizes.tolist(), len(x) - int(group_sizes.sum())])
    return torch.cat([*map(torch.matmul, groups, weight), rest @ (0 * weight.sum(0))])


def linear(x, weight, bias):
    return nnf.linear(x, weight.T, bias)


def pad(x, pairs, mode, value=None):
    sides = [side for pair in pairs[::-1] for side in pair]
    if mode == "constant":
        return torch.where(nnf.pad(torch.ones(x.shape), sides) > 0, nnf.pad(x, sides), value)
    planes = x.reshape(-1, *x.shape[-len(pairs) :])
    y = nnf.pad(planes.double(), sides, "replicate" if mode == "edge" else mode).to(x.dtype)
    return y.reshape(*x.shape[: -len(pairs)], *y.shape[1:])


def take_ranges(x, ranges):
    for dim, (start, end, step) in enumerate(ranges):
        x = x.index_select(dim, torch.tensor(range(x.shape[dim])[start:end][::step], dtype=int))
    return x


def assign_ranges(x, ranges, values):
    cells = take_ranges(torch.arange(x.numel()).reshape(x.shape), ranges)
    return x.ravel().index_copy(0, cells.ravel(), values.ravel()).reshape(x.shape)


def divide(x, y):
    if x.is_floating_point():
        return x / y
    return torch.where(y == 0, 0, x.div(torch.where(y == 0, 1, y), rounding_mode="trunc"))


def modulo(function):
    return lambda x, y: function(x, torch.where(y == 0, 1, y))


def mean_dim(x, dim):
    return (x.double().sum(dim, True) / x.shape[dim]).to(x.dtype)


def sort(descending):
    return lambda x, dim: tuple(x.sort(dim=dim, descending=descending, stable=True))


def topk(x, k, dim):
    return tuple(each.narrow(dim, 0, k) for each in sort(True)(x, dim))


def part(function, at):
    return lambda *args, **options: function(*args, **options)[at]


def keeping_dim(function, **options):
    return lambda x, dim: function(x, dim, keepdim=True, **options)


TWINS = {
    **{name: getattr(nnf, name) for name in ("gelu", "silu", "mish", "glu", "tanhshrink")},
    "gated_delta_rule": gated_delta_rule,
    "gelu_approximate": lambda x: nnf.gelu(x, approximate="tanh"),
    **{f"conv{dims}d": conv for dims in (1, 2, 3)},
    **{f"conv_transpose{dims}d": conv_transpose for dims in (1, 2, 3)},
    **{f"{name}_dim": keeping_dim(getattr(torch, name)) for name in ("sum", "prod", "any", "all")},
    **dict.fromkeys(["slice", "index"], take_ranges),
    **dict.fromkeys(["slice_assign", "index_assign"], assign_ranges),
    **dict.fromkeys(["max_pool1d", "max_pool2d", "max_pool3d"], part(max_pool_with_indices, 0)),
    **dict.fromkeys(["avg_pool1d", "avg_pool2d", "avg_pool3d"], avg_pool),
    **dict.fromkeys(["mask_where", "mask_fill"], lambda x, mask, y: torch.where(mask, y, x)),
    "adaptive_avg_pool1d": nnf.adaptive_avg_pool1d,
    "adaptive_avg_pool2d": nnf.adaptive_avg_pool2d,
    "adaptive_avg_pool3d": nnf.adaptive_avg_pool3d,
    "affine_grid_2d": nnf.affine_grid,
    "arange_step": lambda *bounds: torch.tensor(range(*bounds), dtype=int),
    "arange": lambda *bounds: torch.tensor(range(*bounds), dtype=int),
    "argmax": lambda x, dim: x.double().argmax(dim, True),
    "argmin": lambda x, dim: x.double().argmin(dim, True),
    "argsort": part(sort(False), 1),
    "argsort_descending": part(sort(True), 1),
    "attention": attention,
    "batch_norm": batch_norm,
    "bool_and": operator.and_,
    "bool_not": operator.invert,
    "bool_or": operator.or_,
    "bool_xor": operator.xor,
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "celu": lambda x, alpha: alpha * nnf.celu(x / alpha),
    "clamp": lambda x, low, high: x.clamp(low, high),
    "cosine_similarity": lambda x, y, dim: nnf.cosine_similarity(x, y, dim).unsqueeze(dim),
    "cross_entropy": cross_entropy,
    "cross_entropy_with_logits": lambda x, p: nnf.cross_entropy(
        x.reshape(-1, x.shape[-1]), p.reshape(-1, x.shape[-1])
    ),
    "cummax": part(torch.cummax, 0),
    "cummin": part(torch.cummin, 0),
    "deform_conv2d": deform_conv,
    "div": divide,
    "elu": lambda x, alpha: torch.where(x > 0, x, alpha * nnf.elu(x)),
    "embedding": lambda weights, indices: nnf.embedding(indices, weights),
    "equal": torch.eq,
    "expand": torch.broadcast_to,
    "fmod": modulo(torch.fmod),
    "fold4d": fold,
    "full": lambda shape, fill, dtype: torch.full(shape, fill),
    "full_like": lambda x, fill: fill.expand(x.shape),
    "grid_sample_2d": nnf.grid_sample,
    "group_norm": with_epsilon(group_norm),
    "hard_sigmoid": lambda x, alpha, beta: nnf.hardsigmoid(6 * (alpha * x + beta) - 3),
    "hard_swish": nnf.hardswish,
    "interpolate": interpolate,
    "is_nan": torch.isnan,
    "l1_norm": lambda x, dim: x.norm(1, dim, True),
    "l2_norm": lambda x, dim: x.norm(2, dim, True),
    "layer_norm": with_epsilon(lambda x, *args: nnf.layer_norm(x, x.shape[-1:], *args)),
    "leaky_relu": lambda x, slope: nnf.prelu(x, slope[None]),
    "grouped_matmul": grouped_matmul,
    "linear": linear,
    "linear_cross_entropy": lambda x, weight, targets, bias, **options: cross_entropy(
        linear(x, weight, bias), targets, **options
    ),
    "linear_kl_div": lambda x, weight, target, target_weight, bias, target_bias: nnf.kl_div(
        linear(x, weight, bias).log_softmax(-1),
        linear(target, target_weight, target_bias).log_softmax(-1),
        reduction="none",
        log_target=True,
    ).sum(-1),
    "log_sigmoid": nnf.logsigmoid,
    "lower": torch.lt,
    "lower_equal": torch.le,
    "max_dim": part(keeping_dim(torch.max), 0),
    "max_dim_with_indices": lambda x, dim: tuple(x.max(dim, True)),
    "max_pair": torch.maximum,
    "max_pool1d_with_indices": max_pool_with_indices,
    "max_pool2d_with_indices": max_pool_with_indices,
    "mean": lambda x: mean_dim(x.ravel(), 0)[0],
    "mean_dim": mean_dim,
    "min_dim": part(keeping_dim(torch.min), 0),
    "min_dim_with_indices": lambda x, dim: tuple(x.min(dim, True)),
    "min_pair": torch.minimum,
    "one_hot": lambda x, classes: nnf.one_hot(x.long(), classes),
    "ones": lambda shape, dtype: torch.ones(shape),
    "pad": pad,
    "powf": lambda x, y: (x.double() ** y).nan_to_num(posinf=0).to(x.dtype),
    "quiet_softmax": quiet_softmax,
    "recip": torch.reciprocal,
    "remainder": modulo(torch.remainder),
    "repeat_dim": lambda x, dim, times: torch.cat([x] * times, dim),
    "rms_norm": with_epsilon(lambda x, *args: nnf.rms_norm(x, x.shape[-1:], *args)),
    "rnnt_loss": rnnt,
    "roll": lambda x, shift, dim: x.roll(-shift, dim),
    "scatter": scatter,
    "select": torch.index_select,
    "select_assign": scatter,
    "softplus": lambda x, beta: nnf.softplus(x * beta) / beta,
    "sort": part(sort(False), 0),
    "sort_descending": part(sort(True), 0),
    "sort_descending_with_indices": sort(True),
    "sort_with_indices": sort(False),
    "squeeze_dim": torch.squeeze,
    "swap_dims": torch.swapaxes,
    "threshold": lambda x, threshold, value: torch.where(x > threshold, x, value),
    "topk": part(topk, 0),
    "topk_with_indices": topk,
    "transpose": lambda x: x.mT,
    "unfold4d": lambda x, kernel, padding, **options: nnf.unfold(
        padded(x, padding), kernel, **options
    ),
    "unsqueeze": lambda x, rank: x[(None,) * (rank - x.ndim)],
    "unsqueeze_dim": torch.unsqueeze,
    "var": keeping_dim(torch.var),
    "var_bias": keeping_dim(torch.var, correction=0),
    "vector_norm": lambda x, p, dim: torch.linalg.vector_norm(x, p, dim, True),
    "vector_normalize": nnf.normalize,
    "zeros": lambda shape, dtype: torch.zeros(shape),
}


def twin(op):
    """A scalar form shares its twin with the op on two arrays. Others have PyTorch's name."""
    name = op.removesuffix("_scalar").removesuffix("_elem")
    return TWINS.get(name) or getattr(torch, name)
