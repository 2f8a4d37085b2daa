"""Convolutions. Each algorithm has a kernel for the result, and one for each gradient."""

import math
from collections.abc import Callable

from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.dispatch import Algorithm, NativeAlgorithm
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.windows import Windows

_Rule = Callable[[Shaped, Shaped, Windows, int], bool]


def rows(name: str, prefix: str, takes: _Rule, wins: _Rule = lambda *_: True) -> list[Algorithm]:
    """Make the table's rows for the C++ kernels whose names start with `prefix`."""

    def conv(backend: Backend, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
        shape = (len(x), *_output_size(x, windows), len(weight))
        return call(prefix, [x, weight], [shape], _options(windows, groups))[0]

    def input_grad(
        backend: Backend, x: Shaped, weight: Array, windows: Windows, groups: int, dy: Array
    ) -> Array:
        return call(f"{prefix}_input_grad", [dy, weight], [x.shape], _options(windows, groups))[0]

    def weight_grad(
        backend: Backend, x: Array, weight: Shaped, windows: Windows, groups: int, dy: Array
    ) -> Array:
        return call(f"{prefix}_weight_grad", [x, dy], [weight.shape], _options(windows, groups))[0]

    def supports(x: Shaped, weight: Shaped, windows: Windows, groups: int, *dy: Array) -> bool:
        return (
            all(window.spacing == 1 for window in windows)
            and takes(x, weight, windows, groups)
            and can_run(x, weight, *dy)
            and min(_output_size(x, windows)) > 0
        )

    def is_faster(x: Shaped, weight: Shaped, windows: Windows, groups: int, *dy: Array) -> bool:
        return wins(x, weight, windows, groups)

    return [
        NativeAlgorithm(kernels.conv, name, conv, "cpu", supports, is_faster),
        NativeAlgorithm(kernels.conv_input_grad, name, input_grad, "cpu", supports, is_faster),
        NativeAlgorithm(kernels.conv_weight_grad, name, weight_grad, "cpu", supports, is_faster),
        # The two apart, above the jnp rows that would join them.
        NativeAlgorithm(kernels.conv_grads, name, _both(input_grad, weight_grad), "cpu", supports, is_faster),
    ]


def _both(*grads: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    return lambda *args: tuple(grad(*args) for grad in grads)


def _options(windows: Windows, groups: int) -> list[int]:
    return [groups, *(x for each in windows for x in (each.stride, each.dilation, each.before))]


def _output_size(x: Shaped, windows: Windows) -> list[int]:
    return [window.count(length) for window, length in zip(windows, x.shape[1:-1], strict=True)]


def is_depthwise(x: Shaped, weight: Shaped, windows: Windows, groups: int) -> bool:
    return len(windows) <= 2 and 1 < groups == x.shape[-1] == weight.shape[0]


def is_3x3(x: Shaped, weight: Shaped, windows: Windows, groups: int) -> bool:
    steps = [(window.size, window.stride, window.dilation) for window in windows]
    return groups == 1 and steps == [(3, 1, 1)] * 2


def is_winograd_faster(x: Shaped, weight: Shaped, windows: Windows, groups: int) -> bool:
    size, (outputs, inputs) = _output_size(x, windows), weight.shape[:2]
    tiles = x.shape[0] * math.prod(math.ceil(length / 4) for length in size)
    # In products: those at the points, and the cost of mapping the tiles and the weight to them.
    winograd = 36 * tiles * inputs * outputs + 500 * tiles * (inputs + outputs)
    winograd += 300 * inputs * outputs
    return winograd < 9 * x.shape[0] * math.prod(size) * inputs * outputs


def is_direct(x: Shaped, weight: Shaped, windows: Windows, groups: int) -> bool:
    return len(windows) <= 3


def is_direct_faster(x: Shaped, weight: Shaped, windows: Windows, groups: int) -> bool:
    return True
