"""Calls of the ops that layers and losses are made of."""

import math
from typing import Any

import numpy as np

from burnjax._utils.checks import NUMBERS, Shape
from burnjax.ops._internal import parse_windows
from burnjax.testing.cases.strategies import Call, Draws, case


def _spatial_dims(draws: Draws) -> int:
    return next((dims for dims in (1, 3) if f"{dims}d" in draws.name), 2)


def _windows(draws: Draws, *dilations: int) -> tuple[Shape, Shape, dict[str, Any]]:
    """Return an input size, a kernel size and options under which each window has a real cell."""
    dims = range(_spatial_dims(draws))
    kernel = tuple(draws.pick(*(3, 2, 1) if dim % 2 else (2, 3, 1)) for dim in dims)
    dilation = tuple(draws.pick(*dilations[:: (-1) ** dim]) for dim in dims)
    size = tuple(d * k + draws.pick(2, 0, 1, 3) for k, d in zip(kernel, dilation, strict=True))
    padding = [(min(draws.pick(1, 0, 2), k - 1), min(draws.pick(0, 1, 2), k - 1)) for k in kernel]
    stride = tuple(draws.pick(2, 1, 3) for _ in dims)
    return size, kernel, {"stride": stride, "padding": padding, "dilation": dilation}


@case("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(draws: Draws) -> Call:
    size, kernel, options = _windows(draws, 2, 1)
    groups, each_in, each_out = draws.pick(2, 1, 1, 3), draws.pick(2, 1, 3), draws.pick(3, 1, 2)
    if "transpose" in draws.name:
        weight = draws.values(groups * each_in, each_out, *kernel)
        options["padding_out"] = [draws.pick(*range(step)[::-1]) for step in options["stride"]]
    else:
        weight = draws.values(groups * each_out, each_in, *kernel)
        options["padding"] = draws.pick(options["padding"], 4)  # Or wider than the kernel.
    x, bias = draws.values(draws.side(), groups * each_in, *size), draws.values(groups * each_out)
    return draws.call(x, weight, draws.maybe(bias), groups=groups, **options)


def _counts(size: Shape, kernel: Shape, options: dict[str, Any]) -> Shape:
    """How many windows fit along each dim."""
    windows = parse_windows("A case", len(size), kernel, **options)
    return tuple(window.count(length) for window, length in zip(windows, size, strict=True))


@case("deform_conv2d")
def _deformable_convolution(draws: Draws) -> Call:
    size, kernel, options = _windows(draws, 2, 1)
    weight_groups, offset_groups = draws.pick((2, 3), (1, 1), (1, 2), (3, 1))
    batch, inputs, outputs = draws.side(), 6 // weight_groups, weight_groups * draws.pick(2, 1)
    taps, counts = offset_groups * math.prod(kernel), _counts(size, kernel, options)
    return draws.call(
        draws.values(batch, 6, *size),
        draws.values(batch, 2 * taps, *counts),
        draws.values(outputs, inputs, *kernel),
        draws.maybe(draws.values(batch, taps, *counts)),
        draws.maybe(draws.values(outputs)),
        weight_groups=weight_groups,
        offset_groups=offset_groups,
        **options,
    )


@case("fold4d", NUMBERS)
def _fold(draws: Draws) -> Call:
    size, kernel, options = _windows(draws, 2, 1)
    (batch, channels), windows = draws.shape(2), math.prod(_counts(size, kernel, options))
    x = draws.values(batch, channels * math.prod(kernel), windows)
    return draws.call(x, size, kernel, **options)


@case("max_pool1d max_pool2d max_pool1d_with_indices max_pool2d_with_indices")
@case("max_pool3d avg_pool1d avg_pool2d avg_pool3d unfold4d")
def _pool(draws: Draws) -> Call:
    size, kernel, options = _windows(draws, *[1] if draws.name.startswith("avg") else [1, 2])
    if draws.name != "unfold4d":
        options["ceil_mode"] = draws.pick(True, False)
        options["stride"] = draws.maybe(options["stride"])
    if draws.name.startswith("avg"):
        del options["dilation"]
        options["count_include_pad"] = draws.pick(False, True)
    return draws.call(draws.values(*draws.shape(2), *size), kernel, **options)


@case("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d interpolate")
def _resample(draws: Draws) -> Call:
    dims = range(_spatial_dims(draws))
    size = [draws.pick(5, 4, 6, 1) for _ in dims]
    output = [draws.pick(*(7, 2, 1, 3) if dim else (3, 2, 1, 8)) for dim in dims]
    x = draws.values(*draws.shape(2), *size)
    if draws.name != "interpolate":
        return draws.call(x, output)
    mode = draws.pick("bicubic", "bilinear", "nearest", "lanczos3", "nearest_exact")
    return draws.call(x, output, mode=mode, align_corners=draws.pick(False, True))


@case("grid_sample_2d")
def _grid_sample(draws: Draws) -> Call:
    x = draws.values(batch := draws.side(), draws.side(turn=1), *draws.shape(2, least=1))
    reach = draws.pick(1.5, 6)
    return draws.call(
        x,
        draws.values(batch, draws.side(turn=2), draws.side(turn=4), 2, low=-reach, high=reach),
        mode=draws.pick("bilinear", "bicubic", "nearest"),
        padding_mode=draws.pick("reflection", "zeros", "border"),
        align_corners=draws.pick(False, True),
    )


@case("affine_grid_2d")
def _affine_grid(draws: Draws) -> Call:
    dims = draws.shape(4)
    return draws.call(draws.values(dims[0], 2, 3), dims, align_corners=draws.pick(True, False))


@case("linear")
def _linear(draws: Draws) -> Call:
    shape, outputs = draws.shape(3, 2, 1), draws.side(turn=1)
    bias = draws.maybe(draws.values(outputs))
    return draws.call(draws.values(*shape), draws.values(shape[-1], outputs), bias)


@case("embedding")
def _embedding(draws: Draws) -> Call:
    rows = draws.side(least=1)
    return draws.call(draws.values(rows, draws.side(turn=1)), draws.indices(rows, *draws.shape(2)))


@case("prelu")
def _prelu(draws: Draws) -> Call:
    shape = draws.shape(4, 3, 2)
    return draws.call(draws.values(*shape), draws.values(draws.pick(shape[1], 1)))


@case("dropout")
def _dropout(draws: Draws) -> Call:
    return draws.call(draws.key(), draws.values(*draws.shape()), draws.pick(0.3, 0.5, 0.0, 1.0))


@case("layer_norm rms_norm")
def _last_dim_norm(draws: Draws) -> Call:
    leading, width = draws.shape(2, 1, 0), draws.side(least=1, turn=2)
    beta = [draws.maybe(draws.values(width))] if draws.name == "layer_norm" else []
    return draws.call(draws.values(*leading, width), draws.values(width), *beta, draws.positive())


@case("group_norm")
def _group_norm(draws: Draws) -> Call:
    groups = draws.pick(2, 1, 3)
    channels = groups * draws.pick(3, 1, 2)
    x = draws.values(draws.side(), channels, *draws.shape(2, 1, 0, least=1))
    affine = [draws.maybe(draws.values(channels)) for _ in range(2)]
    return draws.call(x, groups, *affine, draws.positive())


@case("batch_norm")
def _batch_norm(draws: Draws) -> Call:
    batch, channels = draws.side(turn=2), draws.side(turn=1)
    x = draws.values(batch, channels, *draws.shape(2, 1, 0, least=1))
    rows = draws.maybe(draws.generator.permutation(batch) != 2)
    return draws.call(
        x, draws.values(channels), draws.values(channels), draws.positive(), rows=rows
    )


@case("attention")
def _attention(draws: Draws) -> Call:
    batch, queries, keys = draws.shape(3)
    shared, width = draws.pick(2, 1), draws.pick(3, 1, 4)
    heads, segment_ids = shared * draws.pick(2, 1, 3), None
    if draws.pick(False, True, False):
        keys, segment_ids = queries, draws.indices(2, batch, queries)
    scores = (batch, heads, queries, keys)
    return draws.call(
        draws.values(batch, heads, queries, width),
        draws.values(batch, shared, keys, width),
        draws.values(batch, shared, keys, draws.pick(2, width)),
        draws.maybe(draws.mask(*draws.pick((batch, 1, 1, keys), scores, scores[2:]))),
        draws.maybe(draws.values(*draws.thinned(scores, 1))),
        scale=draws.maybe(draws.positive()),
        softcap=draws.maybe(draws.positive()),
        is_causal=draws.pick(True, False),
        window=draws.pick(2, None, 1, None, 3),
        segment_ids=segment_ids,
        quiet_softmax=draws.pick(False, True),
        dropout=draws.pick(0.3, 0.0, 0.0),
        dropout_key=draws.key(),
    )


@case("gated_delta_rule")
def _gated_delta_rule(draws: Draws) -> Call:
    rows, key_heads = (draws.side(turn=1), draws.side(turn=4)), draws.pick(2, 1)
    heads, d_key, d_value = (
        key_heads * draws.pick(2, 1, 3),
        draws.pick(3, 2, 4),
        draws.pick(2, 1, 5),
    )
    return draws.call(
        *(draws.values(*rows, key_heads, d_key, low=-0.8, high=0.8) for _ in range(2)),
        draws.values(*rows, heads, d_value),
        draws.values(*rows, heads, low=-1, high=0),
        draws.values(*rows, heads, low=0, high=1),
        draws.maybe(draws.values(rows[0], heads, d_key, d_value)),
        scale=draws.maybe(draws.positive()),
        normalize_qk=draws.pick(True, False),
        mask_pad=draws.pick(None, draws.mask(*rows)),
        segment_ids=draws.maybe(draws.mask(*rows).cumsum(1, np.int32) % 2),
    )


@case("cross_entropy linear_cross_entropy")
def _cross_entropy(draws: Draws) -> Call:
    rows, classes = draws.shape(2, 1, 0), draws.side(least=1, turn=2)
    pads = draws.pick((-1, 1), (), (0,))
    targets = np.asarray(draws.generator.choice([*range(classes), *pads], rows), np.int32)
    options = {
        "weights": draws.maybe(draws.positive(classes)),
        "smoothing": draws.pick(draws.values(low=0, high=0.5), 0.0),
        "pad_tokens": pads,
        "reduction": draws.pick("mean", "none", "sum"),
    }
    if draws.name == "cross_entropy":
        return draws.call(draws.values(*rows, classes), targets, **options)
    hidden, weight = draws.values(*rows, 5), draws.values(5, classes)
    return draws.call(hidden, weight, targets, draws.maybe(draws.values(classes)), **options)


@case("linear_kl_div")
def _linear_kl_div(draws: Draws) -> Call:
    rows, classes = draws.shape(2, 1, 0), draws.side(least=1, turn=2)
    layers = [draws.values(*shape) for n in (5, 3) for shape in ((*rows, n), (n, classes))]
    return draws.call(*layers, *(draws.maybe(draws.values(classes)) for _ in range(2)))


@case("cross_entropy_with_logits")
def _soft_cross_entropy(draws: Draws) -> Call:
    shape = draws.shape(2, 3, 1)
    return draws.call(draws.values(*shape), draws.values(*shape, low=0, high=1))


@case("rnnt_loss")
def _rnnt(draws: Draws) -> Call:
    batch, steps, labels = draws.side(), draws.side(least=1, turn=2), draws.side()
    classes = draws.pick(4, 2)
    blank = draws.pick(1, 0, classes - 1)
    return draws.call(
        draws.values(batch, steps, labels + 1, classes),
        (blank + 1 + draws.indices(classes - 1, batch, labels)) % classes,
        1 + draws.indices(steps, batch),
        draws.indices(labels + 1, batch),
        blank=blank,
        fused_log_softmax=draws.pick(True, False),
    )
