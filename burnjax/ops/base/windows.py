"""The geometry of convolutions and pools, one spatial dim at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from burnjax._utils.checks import integer

PerDim = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]

SPATIAL_DIMS = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}

MAX_UNROLLED_TAPS = 8  # A pool's taps are slices in the compiled program, up to this many.


@dataclasses.dataclass(frozen=True)
class Window:
    """How a kernel slides along one dim."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    spacing: int = 1  # The input's own dilation, which undoes a stride in a backward pass.

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def count(self, length: int) -> int:
        """How many positions the window takes along a dim of this length."""
        return (self.slack(length) // self.stride) + 1

    def slack(self, length: int) -> int:
        """How far the window can slide."""
        return (length - 1) * self.spacing + 1 + self.before + self.after - self.span

    def taps(self, padded: Array, axis: int) -> list[Array]:
        """For each cell of the kernel, what it sees at every position of the window."""
        reach = padded.shape[axis] - self.span + 1
        return [
            lax.slice_in_dim(padded, start, start + reach, self.stride, axis)
            for start in range(0, self.span, self.dilation)
        ]


Windows = tuple[Window, ...]


def pad_dim(x: Array, axis: int, fill: float, before: int, after: int, gaps: int = 0) -> Array:
    """Pad one dim, with `gaps` cells between neighbours. A negative amount crops."""
    amounts = [(before, after, gaps) if dim == axis else (0, 0, 0) for dim in range(x.ndim)]
    return lax.pad(x, x.dtype.type(fill), amounts) if before or after or gaps else x


def per_dim(op: str, name: str, value: PerDim, dims: int, minimum: int = 1) -> tuple[int, ...]:
    return tuple(integer(op, name, each, minimum) for each in _one_a_dim(op, name, value, dims))


def _one_a_dim(op: str, name: str, value: Any, dims: int) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value] * dims
    if len(values) != dims:
        raise ValueError(f"{op} got {name}={value}, but expected one int or {dims} entries.")
    return values


def parse_windows(
    op: str, dims: int, kernel_size: PerDim, stride: PerDim, padding: Padding, dilation: PerDim
) -> Windows:
    return tuple(
        Window(size, step, spread, *per_dim(op, "padding", sides, 2, minimum=0))
        for size, step, spread, sides in zip(
            per_dim(op, "kernel_size", kernel_size, dims),
            per_dim(op, "stride", stride, dims),
            per_dim(op, "dilation", dilation, dims),
            _one_a_dim(op, "padding", padding, dims),
            strict=True,
        )
    )


def make_windows(
    op: str,
    lengths: Sequence[int],
    kernel_size: PerDim,
    stride: PerDim,
    padding: Padding,
    dilation: PerDim,
    ceil_mode: bool = False,
) -> Windows:
    """Check an op's window options against the lengths of its input's spatial dims."""
    windows = parse_windows(op, len(lengths), kernel_size, stride, padding, dilation)
    for window, length in zip(windows, lengths, strict=True):
        overhang = window.stride - 1 if ceil_mode else 0
        if isinstance(length, int) and (length == 0 or window.slack(length) + overhang < 0):
            raise ValueError(
                f"{op} got input of size {tuple(lengths)} with padding {padding}, but its window "
                f"spans {tuple(each.span for each in windows)}. Use a larger input, more padding "
                "or a smaller kernel."
            )
    return windows
