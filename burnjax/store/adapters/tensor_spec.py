"""How one tensor of a file maps to arrays of a module."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core.param import Variable


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """One tensor of a file: some arrays, each flipped and transposed, joined along `dim`."""

    name: str
    ids: tuple[str, ...]  # Empty for a counter that only PyTorch has.
    part_shape: tuple[int, ...] = ()  # Of each array, once it is transposed.
    axes: tuple[int, ...] | None = None
    flipped: tuple[int, ...] = ()
    reshaped: tuple[int, ...] | None = None
    dim: int = 0  # 0 but for layers that are stacked for `scan`.

    @property
    def shape(self) -> tuple[int, ...]:
        if len(self.ids) > 1:
            shape, dim = self.part_shape, self.dim
            return (*shape[:dim], len(self.ids) * shape[dim], *shape[dim + 1 :])
        return self.reshaped or self.part_shape

    def join(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        if not self.ids:
            return np.zeros((), np.int64)
        parts = [np.flip(x, self.flipped).transpose(self.axes) if self.axes else x for x in arrays]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts, self.dim)).reshape(
            self.shape
        )

    def split(self, tensor: NDArray[Any]) -> list[NDArray[Any]]:
        shape, dim = self.part_shape, self.dim
        apart = np.moveaxis(tensor.reshape(*shape[:dim], len(self.ids), *shape[dim:]), dim, 0)
        parts = [apart[at, ...] for at in range(len(self.ids))]
        if self.axes is None:
            return parts
        return [np.flip(x.transpose(np.argsort(self.axes).tolist()), self.flipped) for x in parts]


def spec_of(
    name: str,
    id: str,
    variable: Variable,
    axes: tuple[int, ...] | None = None,
    flipped: tuple[int, ...] = (),
) -> TensorSpec:
    """`axes` and `flipped` are those of one layer. The leading dims of a stack stay first."""
    shape = variable.array.shape
    if axes is None:
        return TensorSpec(name, (id,), shape)
    stack = len(shape) - len(axes)
    axes, flipped = (*range(stack), *(stack + x for x in axes)), tuple(stack + x for x in flipped)
    return TensorSpec(name, (id,), tuple(shape[at] for at in axes), axes, flipped)


def dotted(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)
