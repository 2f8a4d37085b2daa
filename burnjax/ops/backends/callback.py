"""The one bridge from a JAX program to another array library.

It uses `buffer_callback`, because `pure_callback` deadlocks on one core and fails on float64.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import is_float, upcast
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.kernels.general import Formula
from burnjax.ops.base.kernels.kernel import Kernel
from burnjax.ops.base.namespace import Namespace
from burnjax.ops.base.windows import Window, Windows, pad_dim


class Foreign(Backend, abc.ABC):
    """Runs every formula, and the window kernels, in another library.

    JAX still moves the data around each call: it pads, transposes, and widens 16-bit floats.
    """

    xp: Namespace

    @abc.abstractmethod
    def view(self, buffer: Any) -> Any:
        """Return the library's array over one of XLA's buffers, without a copy."""

    @abc.abstractmethod
    def correlate(self, x: Any, weight: Any, windows: Windows, groups: int) -> Any:
        """Like `conv` on the library's arrays, but `x` is already padded and spaced."""

    @abc.abstractmethod
    def slide(self, x: Any, axis: int, window: Window) -> Any:
        """Return a view with each position of the window along `axis`, and its taps last."""

    @contextlib.contextmanager
    def running(self, context: Any, buffer: Any) -> Iterator[None]:
        """Set the library up for one call on the device that holds `buffer`."""
        yield

    def run_formula(self, formula: Formula, *arrays: Array | None, **options: Any) -> Any:
        plain = functools.partial(run_formula.plain, self, formula, **options)
        return self._call(functools.partial(formula, self.xp, **options), plain, *arrays)

    def conv(self, x: Array, weight: Array, windows: Windows, groups: int) -> Any:
        if x.size == 0:
            return kernels.conv.plain(self, x, weight, windows, groups)
        for axis, window in enumerate(windows, start=1):
            x = pad_dim(x, axis, 0, window.before, window.after, gaps=window.spacing - 1)
        options: Any = {"windows": tuple(map(_unpadded, windows)), "groups": groups}
        plain = functools.partial(kernels.conv.plain, self, **options)
        return self._call(functools.partial(self.correlate, **options), plain, x, weight)

    def window_max(self, x: Array, axis: int, window: Window) -> Any:
        return self._pool(kernels.window_max, self.xp.max, -jnp.inf, x, axis, window)

    def window_sum(self, x: Array, axis: int, window: Window) -> Any:
        return self._pool(kernels.window_sum, self.xp.sum, 0, x, axis, window)

    def _pool(
        self,
        kernel: Kernel[..., Array],
        reduce: Any,
        fill: float,
        x: Array,
        axis: int,
        window: Window,
    ) -> Any:
        plain = functools.partial(kernel.plain, self, axis=axis, window=_unpadded(window))
        padded = pad_dim(x, axis, fill, window.before, window.after)
        return self._call(lambda x: reduce(self.slide(x, axis, window), axis=-1), plain, padded)

    def _call(self, function: Callable[..., Any], plain: Callable[..., Any], *arrays: Any) -> Any:
        """Run `function` on the library's arrays. Its JAX twin `plain` gives the result type."""
        expected = jax.eval_shape(plain, *arrays)
        if any(leaf.size == 0 for leaf in jax.tree.leaves((arrays, expected))):
            return plain(*arrays)  # An empty buffer has no address to share.

        def callback(context: Any, outputs: Any, *inputs: Any) -> None:
            with self.running(context, jax.tree.leaves(outputs)[0]):
                results = function(*jax.tree.map(self.view, inputs))
                for output, result in zip(*map(jax.tree.leaves, (outputs, results)), strict=True):
                    self.view(output)[...] = result

        wide = jax.eval_shape(_widen_floats, expected)
        results = buffer_callback(callback, wide, vmap_method="sequential")(*_widen_floats(arrays))
        return jax.tree.map(lambda result, like: result.astype(like.dtype), results, expected)


def _unpadded(window: Window) -> Window:
    return Window(window.size, window.stride, window.dilation)


def _widen_floats(tree: Any) -> Any:
    return jax.tree.map(lambda x: upcast(x) if is_float(x) else x, tree)
