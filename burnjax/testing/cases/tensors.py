"""Calls of the ops that work on arrays of any meaning."""

import math
from typing import Any

import numpy as np

from burnjax._utils.checks import ANY_KIND, NUMBERS, Shape
from burnjax.ops._internal import resized
from burnjax.testing.cases.strategies import Call, Draws, case

_DOMAINS = {
    **dict.fromkeys(["recip", "sqrt", "log", "log1p"], (0.2, 3)),
    **dict.fromkeys(["asin", "acos", "atanh", "tan"], (-0.9, 0.9)),
    "acosh": (1.1, 3),
}


@case("zeros ones full", reads_arrays=False)
def _filled(draws: Draws) -> Call:
    fill = [1] if draws.name == "full" else []
    return draws.call(draws.shape(), *fill, dtype=draws.pick("float32", "int16", "bool"))


@case("arange arange_step", reads_arrays=False)
def _counted(draws: Draws) -> Call:
    step = [draws.pick(2, -3, 1)] if draws.name == "arange_step" else []
    return draws.call(draws.pick(-2, 0, 9), draws.pick(7, 0, -5), *step)


@case("eye", reads_arrays=False)
def _eye(draws: Draws) -> Call:
    return draws.call(draws.side())


def _distribution(draws: Draws) -> Any:
    return draws.pick(("normal", 1.0, 2.0), ("uniform", -1.0, 3.0), ("bernoulli", 0.3))


@case("random", reads_arrays=False)
def _random(draws: Draws) -> Call:
    return draws.call(draws.key(), draws.shape(), _distribution(draws))


@case("random_like", has_slope=False)
def _random_like(draws: Draws) -> Call:
    return draws.call(draws.key(), draws.values(*draws.shape()), _distribution(draws))


@case("cast", ANY_KIND)
def _cast(draws: Draws) -> Call:
    x = draws.values(*draws.shape())
    if draws.dtype == "float64":  # Finite differences cannot see through rounding.
        return draws.call(x, "float64")
    return draws.call(
        x, draws.pick("float16" if draws.dtype == "float32" else "float32", "int32", "bool")
    )


@case("recip sqrt exp log log1p erf sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh")
@case("gelu gelu_approximate sigmoid log_sigmoid silu mish selu tanhshrink")
@case("neg abs sign floor ceil round relu sum", NUMBERS)
@case("zeros_like ones_like detach is_nan any all", ANY_KIND, has_slope=False)
@case("bool_not", ("bool",), has_slope=False)
@case("bitwise_not", ("int",), has_slope=False)
def _unary(draws: Draws) -> Call:
    low, high = _DOMAINS.get(draws.name, (-2, 2))
    return draws.call(draws.values(*draws.shape(), low=low, high=high))


@case("hard_swish")
@case("prod", NUMBERS)
def _few_values(draws: Draws) -> Call:
    return draws.call(draws.values(*draws.shape(2, 1, 0), low=-4, high=4))


@case("mean max min", NUMBERS)
def _not_empty(draws: Draws) -> Call:
    return draws.call(draws.values(*draws.shape(least=1)))


@case("atan2")
@case("add sub mul div remainder fmod powf max_pair min_pair", NUMBERS)
@case("equal not_equal greater greater_equal lower lower_equal", ANY_KIND, has_slope=False)
@case("bool_and bool_or bool_xor", ("bool",), has_slope=False)
@case("bitwise_and bitwise_or bitwise_xor", ("int",), has_slope=False)
@case("bitwise_left_shift bitwise_right_shift", ("int",), has_slope=False)
def _binary(draws: Draws) -> Call:
    shape = draws.shape()
    return draws.call(_base(draws, draws.thinned(shape)), draws.values(*draws.thinned(shape, 1)))


def _base(draws: Draws, shape: Shape) -> Any:
    is_power = draws.name.startswith("powf") and draws.kind == "float"
    return draws.positive(*shape) if is_power else draws.values(*shape)


@case("add_scalar sub_scalar mul_scalar div_scalar remainder_scalar fmod_scalar", NUMBERS)
@case("powf_scalar clamp_min clamp_max full_like", NUMBERS)
@case("equal_elem not_equal_elem greater_elem lower_elem", NUMBERS, has_slope=False)
@case("greater_equal_elem lower_equal_elem", NUMBERS, has_slope=False)
def _with_scalar(draws: Draws) -> Call:
    return draws.call(_base(draws, draws.shape()), draws.values())


@case("leaky_relu elu celu softplus")
def _with_parameter(draws: Draws) -> Call:
    return draws.call(draws.values(*draws.shape()), draws.positive())


@case("hard_sigmoid threshold")
@case("clamp", NUMBERS)
def _with_two_scalars(draws: Draws) -> Call:
    return draws.call(
        draws.values(*draws.shape()), draws.values(low=-1, high=0), draws.values(low=0, high=1)
    )


@case("softmax quiet_softmax log_softmax l1_norm l2_norm")
@case("sum_dim prod_dim cumsum cumprod cummax cummin sort sort_descending", NUMBERS)
@case("sort_with_indices sort_descending_with_indices", NUMBERS)
@case("unsqueeze_dim", ANY_KIND)
@case("any_dim all_dim argsort argsort_descending", ANY_KIND, has_slope=False)
def _along_a_dim(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim()
    return draws.call(draws.values(*shape), dim)


@case("var var_bias")
@case("mean_dim max_dim min_dim max_dim_with_indices min_dim_with_indices", NUMBERS)
@case("argmax argmin", ANY_KIND, has_slope=False)
def _along_a_dim_with_values(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim(least=2 if draws.name == "var" else 1)
    return draws.call(draws.values(*shape), dim)


@case("glu")
@case("squeeze_dim", ANY_KIND)
def _along_a_dim_of_a_size(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim()
    length = 2 * shape[dim] if draws.name == "glu" else 1
    return draws.call(draws.values(*resized(shape, dim, length)), dim)


@case("topk topk_with_indices", NUMBERS)
def _top(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim()
    return draws.call(draws.values(*shape), min(draws.pick(2, 1, 0, 5), shape[dim]), dim)


@case("vector_norm vector_normalize")
def _norm(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim(least=1)
    return draws.call(draws.values(*shape), draws.pick(3, 2, 1.5, 1, math.inf, -math.inf, 0), dim)


@case("cosine_similarity")
def _cosine(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim()
    return draws.call(draws.values(*shape), draws.values(*draws.thinned(shape, 1)), dim)


@case("matmul", NUMBERS)
def _matmul(draws: Draws) -> Call:
    batch, (m, k, n) = draws.shape(2, 1, 0), draws.shape(3)
    left = draws.pick((*draws.thinned(batch), m, k), (*batch, m, k), (k,))
    right = draws.pick((*draws.thinned(batch, 1), k, n), (k, n), (k,))
    return draws.call(draws.values(*left), draws.values(*right))


@case("grouped_matmul")
def _grouped_matmul(draws: Draws) -> Call:
    (groups, k, n), rows = draws.shape(3), 3 * draws.side()
    # Some rows may be in no group.
    owners = draws.indices(groups + draws.pick(1, 0) or 1, rows)
    sizes = np.bincount(owners, minlength=groups)[:groups].astype(np.int32)
    return draws.call(draws.values(rows, k), draws.values(groups, k, n), sizes)


@case("reshape", ANY_KIND)
def _reshape(draws: Draws) -> Call:
    shape = draws.shape(least=1)
    return draws.call(draws.values(*shape), (-1, *shape[:0:-1]))


@case("flatten swap_dims", ANY_KIND)
def _two_dims(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim()
    return draws.call(draws.values(*shape), dim, draws.pick(*range(len(shape))[dim:][::-1]))


@case("expand", ANY_KIND)
def _expand(draws: Draws) -> Call:
    shape = draws.shape()
    return draws.call(draws.values(*draws.thinned(shape, 1)), shape)


@case("unsqueeze", ANY_KIND)
def _unsqueeze(draws: Draws) -> Call:
    return draws.call(draws.values(*draws.shape()), draws.pick(5, 4))


@case("transpose triu tril", ANY_KIND)
def _matrices(draws: Draws) -> Call:
    diagonal = [] if draws.name == "transpose" else [draws.pick(1, 0, -1, 7)]
    return draws.call(draws.values(*draws.shape(3, 2, 4)), *diagonal)


@case("permute flip", ANY_KIND)
def _reorder(draws: Draws) -> Call:
    shape = draws.shape()
    cycle = [*range(1, len(shape)), 0][: len(shape)]  # Unlike a swap, it is not its own inverse.
    axes = draws.pick(cycle, draws.generator.permutation(len(shape)).tolist())
    return draws.call(draws.values(*shape), axes[: 2 if draws.name == "flip" else None])


@case("repeat_dim", ANY_KIND)
def _repeat(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim()
    return draws.call(draws.values(*shape), dim, draws.side())


@case("chunk split roll", ANY_KIND)
def _cut(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim(least=3)
    return draws.call(draws.values(*shape), draws.pick(2, 1, 3, 7), dim)


@case("narrow", ANY_KIND)
def _narrow(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim()
    start, length = draws.pick(1, 0, 2), draws.side()
    whole = resized(shape, dim, start + length + draws.pick(2, 0))
    return draws.call(draws.values(*whole), dim, start, length)


@case("cat stack", ANY_KIND)
def _join(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim()
    lengths = [draws.side(turn=at) for at in range(draws.pick(3, 2, 1))]
    shapes = [resized(shape, dim, n) if draws.name == "cat" else shape for n in lengths]
    return draws.call([draws.values(*each) for each in shapes], dim)


@case("pad", ANY_KIND)
def _pad(draws: Draws) -> Call:
    mode = draws.pick("constant", "reflect", "edge")
    leading, padded = draws.shape(1, 0, 2), draws.shape(2, 1, least=0 if mode == "constant" else 3)
    pairs = [(draws.pick(1, 0, 2), draws.pick(2, 0, 1)) for _ in padded]
    fill = [draws.values()] if mode == "constant" else []
    return draws.call(draws.values(*leading, *padded), pairs, mode, *fill)


@case("slice index slice_assign index_assign", ANY_KIND)
def _slice(draws: Draws) -> Call:
    shape = tuple(2 * side for side in draws.shape(2, 3, 1))
    ranges = [
        (draws.pick(1, 0, -2, 9), draws.pick(None, -1, 3, 99, 0), draws.pick(-2, 1, 2, -1, 3))
        for _ in shape[: draws.pick(2, 1, 3, 0)]
    ]
    if not draws.name.endswith("assign"):
        return draws.call(draws.values(*shape), ranges)
    part = [len(range(n)[a:b][::step]) for n, (a, b, step) in zip(shape, ranges, strict=False)]
    return draws.call(draws.values(*shape), ranges, draws.values(*part, *shape[len(part) :]))


@case("gather select scatter select_assign", ANY_KIND)
def _indexed(draws: Draws) -> Call:
    shape, dim = draws.shape_and_dim(least=1)
    count = draws.side(turn=4)
    part = resized(shape, dim, count)
    indices = draws.indices(shape[dim], *[count] if draws.name.startswith("select") else part)
    if draws.name in ("gather", "select"):
        return draws.call(draws.values(*shape), dim, indices)
    update = draws.pick("mul", "add", "max", "assign", "min")
    return draws.call(draws.values(*shape), dim, indices, draws.values(*part), update)


@case("one_hot", ("int",), has_slope=False)
def _one_hot(draws: Draws) -> Call:
    return draws.call(draws.values(*draws.shape(), low=0, high=1), draws.pick(4, 5))


@case("mask_where mask_fill", ANY_KIND)
def _masked(draws: Draws) -> Call:
    shape = draws.shape()
    others = draws.values(*draws.thinned(shape, 1) if draws.name == "mask_where" else ())
    return draws.call(draws.values(*draws.thinned(shape)), draws.mask(*shape[1:]), others)
