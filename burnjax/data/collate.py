"""Turning items into a batch."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from burnjax._utils.padding import padded
from burnjax.data.datasets import ArrayDataset, Dataset, Indices, SelectionDataset, check_ints

_MIN_PADDED_LENGTH = 16


def batch_reader(dataset: Dataset) -> Callable[[Indices], Any] | None:
    """Return the dataset's way to give a whole batch at once, if it has one."""
    if type(dataset) in (ArrayDataset, np.ndarray):  # A subclass may want single items.
        return dataset.__getitem__  # type: ignore[return-value]
    if isinstance(dataset, SelectionDataset):
        is_plain = type(dataset).__getitem__ is SelectionDataset.__getitem__
        if is_plain and (read := batch_reader(dataset.dataset)):
            return lambda indices: read(np.array([dataset.indices[i] for i in indices.tolist()]))
    # Grain's and Hugging Face's datasets have a `batch(batch_size)`, which is something else.
    method: Any = getattr(dataset, "batch", None)
    if inspect.ismethod(method) and list(inspect.signature(method).parameters) == ["indices"]:
        return method
    return None


def stack(items: Sequence[Any], indices: Indices | list[int]) -> Any:
    """Stack items field by field. `indices` name them in errors."""

    def stack_field(key: str, rows: list[NDArray[Any]]) -> NDArray[Any]:
        for index, row in zip(indices, rows, strict=True):
            if row.shape != rows[0].shape:
                raise ValueError(
                    f"Items {indices[0]} and {index} hold arrays of shapes {rows[0].shape} and "
                    f"{row.shape}{key and f' at {key}'}, but a batch needs one shape. For "
                    "sequences, give the DataLoader batcher=data.PaddingBatcher(). Otherwise "
                    "resize them in a data.MapperDataset."
                )
        return np.array(rows)

    return _map_fields(stack_field, items)


@dataclasses.dataclass(frozen=True)
class PaddingBatcher:
    """A `DataLoader`'s `batcher` for sequences of different lengths.

    Arrays of `[steps, ...]` become `[batch, length, ...]`, padded at the end. `length` is the next
    power of two, at least 16, so that jit compiles for few shapes. Scalars, such as labels, are
    only stacked. Each padded array remembers its lengths, so that the Learner's losses and metrics
    leave the padding out, and real steps that equal `pad_value` still count. JAX drops the
    lengths, so give a jitted `train.Step` the result of its `prepare`.

    Args:
        pad_value: The value to pad with.
        max_length: The maximum of `length`. Longer sequences are truncated.
        keep: Fields to stack without padding: positions in a tuple item, or keys of a dict item.

    Example:
        >>> tokens, labels = data.PaddingBatcher(max_length=3)([([5], 0), ([6, 7, 8, 9], 1)])
        >>> tokens.tolist()
        [[5, 0, 0], [6, 7, 8]]
    """

    pad_value: float = 0
    max_length: int | None = None
    keep: tuple[int | str, ...] = ()

    def __post_init__(self) -> None:
        if self.max_length is not None:
            check_ints(self, 1, max_length=self.max_length)

    def __call__(self, items: Sequence[Any]) -> Any:
        """Return the batch, with the tuple or dict structure of an item."""
        if not self.keep:
            return _map_fields(self._pad, items)
        is_dict = isinstance(items[0], Mapping)
        names = list(items[0] if is_dict else range(len(items[0])))
        if not set(self.keep) <= set(names):
            raise ValueError(
                f"PaddingBatcher got keep={self.keep!r}, but expected some of the fields {names}."
            )
        fields = {
            name: _map_fields(
                (lambda _, rows: np.stack(rows)) if name in self.keep else self._pad,
                [item[name] for item in items],
                f"[{name!r}]",
            )
            for name in names
        }
        return fields if is_dict else tuple(fields.values())

    def _pad(self, key: str, rows: list[NDArray[Any]]) -> Any:
        if all(row.ndim == 0 for row in rows):
            return np.array(rows)
        # An empty list has no dtype and no width of its own.
        filled = [row for row in rows if row.shape != (0,)] or rows
        if len({row.shape[1:] if row.ndim else None for row in filled}) > 1:
            raise ValueError(
                f"PaddingBatcher got arrays of shapes {sorted({row.shape for row in filled})}"
                f"{key and f' at {key}'}, but expected them to differ in the first dim only. Put "
                "the steps first."
            )
        length = max(_MIN_PADDED_LENGTH, 1 << (max(map(len, rows)) - 1).bit_length())
        length = min(length, self.max_length or length)
        batch = np.empty(
            (len(rows), length, *filled[0].shape[1:]),
            np.result_type(*{row.dtype for row in filled}),
        )
        pad = np.array(self.pad_value).astype(batch.dtype)
        if batch.dtype.kind in "biu" and pad != self.pad_value:
            raise ValueError(
                f"PaddingBatcher got pad_value={self.pad_value}, which does not fit sequences of "
                f"{batch.dtype}. Choose another value, or convert the sequences."
            )
        batch[:] = pad
        for place, row in zip(batch, rows, strict=True):
            if len(row):
                place[: len(row)] = row[:length]
        is_padding = np.arange(length) >= np.array([[len(row)] for row in rows])
        batch = padded(batch, np.expand_dims(is_padding, tuple(range(2, batch.ndim))))
        self._latest[batch.shape, batch.dtype] = batch
        return batch

    @functools.cached_property
    def _latest(self) -> dict[Any, Any]:
        """While an array of each shape lives, a loss notices a copy that has lost its lengths."""
        return {}


def _map_fields(
    combine: Callable[[str, list[NDArray[Any]]], Any], items: Sequence[Any], root: str = ""
) -> Any:
    def field(path: Any, *rows: Any) -> Any:
        key = root + jax.tree_util.keystr(path)
        if isinstance(rows[0], Mapping):  # One that JAX does not know, such as a tokenizer's.
            return _map_fields(combine, [dict(row) for row in rows], key)
        return combine(key, [np.asarray(row) for row in rows])

    return jax.tree.map_with_path(field, *items, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, int | float) or _is_list_of_numbers(item) for item in value
    )
