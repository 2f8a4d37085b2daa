"""Convolutions. Each algorithm has a kernel for the result, and one for the gradients."""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.dispatch import Algorithm, ForeignAlgorithm
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.windows import Windows

_Rule = Callable[[Shaped, Shaped, Windows, int], bool]


def rows(name: str, prefix: str, takes: _Rule, wins: _Rule = lambda *_: True) -> list[Algorithm]:
    """Make the table's rows for the C++ kernels whose names start with `prefix`."""

    def conv(backend: Backend, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
        shape = (len(x), *_output_size(x, windows), len(weight))
        options = _options(windows, groups)
        return call(prefix, [x, weight], [shape], options, as_stored=[0, 1], stored_results=[0])[0]

    def grads(
        backend: Backend,
        x: Any,
        weight: Any,
        windows: Windows,
        groups: int,
        dy: Array,
        used: tuple[bool, bool] = (True, True),
    ) -> tuple[Array, ...]:
        inputs = [x if used[1] else None, weight if used[0] else None, dy]
        shapes = [x.shape if used[0] else None, weight.shape if used[1] else None]
        stored: Any = {"as_stored": [0, 1, 2], "stored_results": [0, 1]}
        return tuple(call(f"{prefix}_grads", inputs, shapes, _options(windows, groups), **stored))

    def input_grad(*args: Any) -> Array:
        return grads(*args, used=(True, False))[0]  # type: ignore[misc]

    def weight_grad(*args: Any) -> Array:
        return grads(*args, used=(False, True))[1]  # type: ignore[misc]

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
        ForeignAlgorithm(kernels.conv, name, conv, "cpu", supports, is_faster),
        ForeignAlgorithm(kernels.conv_input_grad, name, input_grad, "cpu", supports, is_faster),
        ForeignAlgorithm(kernels.conv_weight_grad, name, weight_grad, "cpu", supports, is_faster),
        ForeignAlgorithm(kernels.conv_grads, name, grads, "cpu", supports, is_faster, True),
    ]


def _options(windows: Windows, groups: int) -> list[int]:
    by_dim = [(each.stride, each.dilation, each.before, each.after) for each in windows]
    return [groups, *(x for options in by_dim for x in options)]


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
    winograd = 36 * tiles * inputs * outputs + 900 * tiles * (inputs + outputs)
    winograd += 300 * inputs * outputs
    return winograd < 9 * x.shape[0] * math.prod(size) * inputs * outputs


def is_direct(x: Shaped, weight: Shaped, windows: Windows, groups: int) -> bool:
    return len(windows) <= 3
