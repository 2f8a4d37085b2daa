"""A batch as a loader gives it, turned into the pytree of arrays that a step takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax import Array

from burnjax._utils.padding import padding_of, with_padding, without_masks
from burnjax.core.dtypes import narrow


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Strings:
    """Stands in a step's batch for the strings that stay on the host. Any use of it says so."""

    key: str

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self.key} holds strings, which stay on the host, but the step uses it. Turn it into "
            "numbers in the dataset, or in the loader's transform."
        )

    __array__ = __jax_array__ = __getitem__ = __iter__ = _refuse
    shape = ndim = dtype = property(_refuse)


class Fields(NamedTuple):
    arrays: list[Any]
    structure: Any

    @property
    def batch(self) -> Any:
        return self.structure.unflatten(self.arrays)

    @property
    def values(self) -> list[Any]:
        """The arrays, without their masks of padding. Checkpoints store a checksum of these."""
        return jax.tree.leaves(without_masks(self.batch))

    @property
    def keys(self) -> list[str]:
        """Such as `batch['tokens']`, for each of `values`."""
        return [
            _key("batch", path) for path, _ in jax.tree.leaves_with_path(without_masks(self.batch))
        ]

    @property
    def rows(self) -> int | None:
        """The leading size of all the arrays, if they share one."""
        return common_rows(self.arrays)

    def shapes(self) -> str:
        pairs = zip(self.keys, self.values, strict=True)
        return ", ".join(f"{key} of shape {array.shape}" for key, array in pairs)


def common_rows(tree: Any) -> int | None:
    sizes = {np.shape(array)[:1] for array in jax.tree.leaves(tree)}
    return sizes.pop()[0] if len(sizes) == 1 and () not in sizes else None


def fields_of(batch: Any) -> Fields:
    fields = Fields(*jax.tree.flatten(_as_arrays(batch, "batch")))
    if not fields.arrays or fields.rows == 0:
        raise ValueError(
            f"Got {fields.shapes() or f'the batch {batch!r:.60}'}, but expected arrays of numbers, "
            "with at least one row."
        )
    return fields


def _key(root: str, path: Any) -> str:
    return root + jax.tree_util.keystr(path)


def _as_arrays(tree: Any, root: str) -> Any:
    def converted(path: Any, value: Any) -> Any:
        if isinstance(value, Array) and padding_of(value) is None:
            return value
        key = _key(root, path)
        if isinstance(value, Mapping):  # One that JAX does not know, such as a tokenizer's output.
            return _as_arrays(dict(value), key)
        if _is_text(value):
            return Strings(key)
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(
                f"{key} holds lists of different lengths, but expected an array. Pad them, with "
                "the tokenizer's padding or with data.PaddingBatcher."
            ) from None
        return with_padding(narrow(value if array.dtype == object else array, key), value)

    return jax.tree.map_with_path(converted, tree, is_leaf=lambda x: _is_text(x) or _is_numbers(x))


def _is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SUT" or (value.dtype == object and _is_text(value.tolist()))
    if isinstance(value, list | tuple):
        filled = [x for x in value if x is not None and not (isinstance(x, list) and not x)]
        return bool(filled) and all(map(_is_text, filled))
    return isinstance(value, str | bytes)


def _is_numbers(value: Any) -> bool:
    """Whether it is an array written as nested lists, and not a list of fields."""
    while isinstance(value, list) and value:
        filled = [x for x in value if not (isinstance(x, list) and not x)]
        if not all(isinstance(x, list) for x in filled):
            return all(isinstance(x, int | float | np.number | np.bool) for x in filled)
        value = filled and filled[0]
    return False
