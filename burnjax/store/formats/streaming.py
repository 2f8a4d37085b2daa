"""Writing tensors one at a time, so that saving does not copy a whole model."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core.devices import to_numpy
from burnjax.core.memory_maps import release_pages

_MAX_COPIED_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """A tensor that is computed whenever its bytes are needed, and is not kept."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    compute: Callable[[], NDArray[Any]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.compute(), dtype)


Tensors = Mapping[str, NDArray[Any] | LazyTensor]


def pieces(tensor: NDArray[Any] | LazyTensor) -> Iterator[memoryview]:
    """Yield the bytes in row-major order. Only a strided array is copied, a part at a time."""
    array = tensor.compute() if isinstance(tensor, LazyTensor) else to_numpy(tensor)
    if array.flags.c_contiguous or array.nbytes <= _MAX_COPIED_BYTES:
        yield np.ravel(array).view(np.uint8).data
    else:
        for part in np.array_split(array, 2) if len(array) > 1 else array:
            yield from pieces(part)
    release_pages()
