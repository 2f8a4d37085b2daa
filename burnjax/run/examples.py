"""The rows of a run on sequences, and how they are padded into batches."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MIN_WIDTH = 16


def _none() -> NDArray[Any]:
    return np.zeros(0, np.int32)


@dataclasses.dataclass(frozen=True)
class Example:
    """A text's `input_ids` or an `audio` file, with its `labels` unless it is to be predicted."""

    input_ids: NDArray[np.int32] = dataclasses.field(default_factory=_none)
    audio: Path | None = None
    labels: NDArray[np.int32] = dataclasses.field(default_factory=_none)
    target: str = ""  # The text of the labels, against which a generated one is scored.
    # Each word's first token, or -1 if it has none.
    word_starts: NDArray[np.intp] = dataclasses.field(default_factory=_none)
    is_truncated: bool = False


def width_for(length: int, limit: int | None = None) -> int:
    """Each width compiles anew, so they double."""
    width = max(1 << (length - 1).bit_length(), _MIN_WIDTH)
    return min(width, limit or width)


def padded(rows: Sequence[Any], value: int, width: int) -> NDArray[np.int32]:
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=value) for row in rows])


def token_batch(
    examples: Sequence[Example], pad_token: int | None, limit: int
) -> dict[str, NDArray[np.int32]]:
    rows = [x.input_ids for x in examples]
    width = width_for(max(map(len, rows)), limit)
    mask = padded([np.ones_like(row) for row in rows], 0, width)
    return {"input_ids": padded(rows, pad_token or 0, width), "attention_mask": mask}


def full_batches(
    examples: Sequence[Example], size: int, limit: int
) -> Iterator[tuple[list[int], list[Example]]]:
    """Yield the places of examples of one width, and those, repeated to fill a batch."""
    widths = np.array([width_for(len(x.input_ids), limit) for x in examples])
    size = min(size, len(examples))
    for width in np.unique(widths):
        places = np.flatnonzero(widths == width)
        for some in np.split(places, range(size, len(places), size)):
            yield some.tolist(), [examples[at] for at in np.resize(some, size).tolist()]
