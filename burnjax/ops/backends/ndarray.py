"""The `ndarray` backend: NumPy, on the CPU."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

from burnjax.core.backend_registry import Autodiff, Backend
from burnjax.ops.backends.callback import Foreign
from burnjax.ops.base.namespace import Combine, Namespace, XpArray, full_index
from burnjax.ops.base.windows import Window, Windows


def create_backend() -> Backend:
    return Autodiff(NdArray())


class NumpyNamespace(Namespace):
    library = np

    def erf(self, x: XpArray) -> XpArray:
        return scipy.special.erf(x)

    def erfc(self, x: XpArray) -> XpArray:
        return scipy.special.erfc(x)

    def sigmoid(self, x: XpArray) -> XpArray:
        return scipy.special.expit(x)

    def cumulative_max(self, x: XpArray, axis: int) -> XpArray:
        return np.maximum.accumulate(x, axis)

    def scatter_add(self, x: XpArray, axis: int, indices: XpArray, values: XpArray) -> XpArray:
        total = x.copy()
        np.add.at(total, full_index(np, axis, indices), values)
        return total

    def scatter_reduce(
        self, x: XpArray, axis: int, indices: XpArray, values: XpArray, combine: Combine
    ) -> XpArray:
        ufunc = {"mul": np.multiply, "min": np.minimum, "max": np.maximum}[combine]
        reduced = x.copy()
        ufunc.at(reduced, full_index(np, axis, indices), values)
        return reduced

    def assign(self, x: XpArray, slices: tuple[slice, ...], values: XpArray) -> XpArray:
        changed = x.copy()
        changed[slices] = values
        return changed


class NdArray(Foreign):
    xp = NumpyNamespace()

    def view(self, buffer: Any) -> XpArray:
        return np.asarray(buffer)

    @contextlib.contextmanager
    def running(self, context: Any, buffer: Any) -> Iterator[None]:
        if hasattr(buffer, "__dlpack_device__") and buffer.__dlpack_device__()[0] != 1:
            raise RuntimeError("The ndarray backend got arrays on a GPU. Move them to a CPU.")
        with np.errstate(all="ignore"):  # As in JAX, an overflow or a NaN is a value.
            yield

    def slide(self, x: XpArray, axis: int, window: Window) -> XpArray:
        positions = (*[slice(None)] * axis, slice(None, None, window.stride))
        return sliding_window_view(x, window.span, axis)[positions][..., :: window.dilation]

    def correlate(self, x: XpArray, weight: XpArray, windows: Windows, groups: int) -> XpArray:
        for axis, window in enumerate(windows, start=1):
            x = self.slide(x, axis, window)
        positions = x.shape[: len(windows) + 1]
        patches = x.reshape(math.prod(positions), groups, -1).swapaxes(0, 1)
        filters = weight.reshape(groups, len(weight) // groups, -1)
        return (patches @ filters.mT).swapaxes(0, 1).reshape(*positions, len(weight))
