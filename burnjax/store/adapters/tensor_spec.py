"""How one tensor of a file maps to arrays of a module."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core.param import Variable


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """One tensor of a file: some arrays, each flipped and transposed, joined along dim 0."""

    name: str
    ids: tuple[str, ...]  # Empty for a counter that only PyTorch has.
    part_shape: tuple[int, ...] = ()  # Of each array, once it is transposed.
    axes: tuple[int, ...] | None = None
    flipped: tuple[int, ...] = ()
    reshaped: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if len(self.ids) > 1:
            return (len(self.ids) * self.part_shape[0], *self.part_shape[1:])
        return self.reshaped or self.part_shape

    def join(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        if not self.ids:
            return np.zeros((), np.int64)
        parts = [np.flip(x, self.flipped).transpose(self.axes) if self.axes else x for x in arrays]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(self.shape)

    def split(self, tensor: NDArray[Any]) -> list[NDArray[Any]]:
        stacked = tensor.reshape(len(self.ids), *self.part_shape)
        parts = [stacked[at, ...] for at in range(len(self.ids))]
        if self.axes is None:
            return parts
        return [np.flip(x.transpose(np.argsort(self.axes).tolist()), self.flipped) for x in parts]


def spec_of(
    name: str, id: str, variable: Variable, axes: tuple[int, ...] | None = None, **more: Any
) -> TensorSpec:
    shape = variable.array.shape
    return TensorSpec(name, (id,), tuple(shape[at] for at in axes) if axes else shape, axes, **more)


def dotted(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)
