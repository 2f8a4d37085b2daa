"""Sharing sequences out evenly, and laying them end to end."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORED_LABEL = -100  # transformers' mark.

Example = Mapping[str, Any]  # `input_ids`, and perhaps `labels`.

_BINS_AT_ONCE = 256  # Each item is compared with so many bins, and not with all.


def balanced_bins(costs: NDArray[Any], count: int) -> list[NDArray[np.intp]]:
    """Share out items with `[items, kinds]` costs, so that all bins have about the same of each.

    The largest item goes first, into the bin that has the least of what it needs.
    """
    order = np.argsort(-costs.sum(1), stable=True)
    # Groups of bins are filled apart. Each gets its share of the items of every size.
    group_of_bin = np.arange(count) % math.ceil(count / _BINS_AT_ONCE)
    group_of_item = np.resize(group_of_bin, len(order))
    bins: list[list[int]] = []
    for group, size in enumerate(np.bincount(group_of_bin)):
        loads, own = np.zeros((size, costs.shape[1])), [list[int]() for _ in range(size)]
        for item in order[group_of_item == group].tolist():
            chosen = (loads @ costs[item]).argmin()
            loads[chosen] += costs[item]
            own[chosen].append(item)
        bins += own
    return [np.array(sorted(each), np.intp) for each in bins]


def packed_rows(rows: Sequence[Sequence[Example]], width: int) -> dict[str, NDArray[Any]]:
    """Return a batch in which each row has its examples as the segments 1, 2 and so on."""
    tokens, segments = np.zeros((2, len(rows), width), np.int32)
    labels = np.full_like(tokens, IGNORED_LABEL)
    for at, row in enumerate(rows):
        start = 0
        for number, example in enumerate(row, 1):
            place = at, slice(start, start + len(example["input_ids"]))
            tokens[place], segments[place] = example["input_ids"], number
            labels[place] = example.get("labels", example["input_ids"])
            labels[at, start], start = IGNORED_LABEL, place[1].stop
    mask = (segments > 0).astype(np.int32)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels, "segment_ids": segments}
