"""Packing sequences end to end, into batches that hardly hold any padding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax._utils.checks import integer
from burnjax._utils.packing import IGNORED_LABEL, Example, balanced_bins, packed_rows
from burnjax.data.loader import DataLoader

_WIDTH_MULTIPLE = 16
_LONG_ROW = 4096  # Past this, more rows take the place of longer ones.


def packing_loader(
    examples: Sequence[Example],
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    devices: int = 1,
    packing: bool = True,
) -> DataLoader:
    """Return a loader of packed batches, with `segment_ids` that keep the examples apart.

    No example is cut. An epoch has as many batches as it would without packing, but long and short
    examples are mixed so that each has nearly the same number of tokens. A batch keeps its
    examples from epoch to epoch. It also has `scored_steps`, which spares the prompts' logits.

    Args:
        examples: Dicts of `input_ids` and perhaps `labels`, or for `train.dpo`, dicts with such a
            dict under `chosen` and under `rejected`.
        batch_size: The examples in a batch, on average.
        shuffle: Whether each epoch has its batches in a new order.
        seed: Decides that order, and which examples of one length share a batch.
        devices: The number that share a batch. It changes the rows, but not the examples in them.
        packing: If false, the same batches have a padded row for each example.

    >>> examples = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
    >>> (batch,) = data.packing_loader(examples, 2)
    >>> batch["input_ids"][0, :6].tolist(), batch["segment_ids"][0, :6].tolist()
    ([1, 2, 3, 4, 5, 0], [1, 1, 1, 2, 2, 0])
    """
    size = integer("packing_loader", "batch_size", batch_size, minimum=1)
    integer("packing_loader", "devices", devices, minimum=1)
    if not len(examples):
        raise ValueError("packing_loader got no examples, but expected at least one.")
    batches = PackedBatches(examples, size, seed, devices if packing else None)
    return DataLoader(batches, 1, shuffle=shuffle, seed=seed, batcher=only_item)


def only_item(items: list[Any]) -> Any:
    return items[0]


class PackedBatches:
    """A dataset whose items are whole batches. Without `devices`, they are padded instead."""

    def __init__(
        self, examples: Sequence[Example], batch_size: int, seed: int, devices: int | None
    ) -> None:
        self._examples, self._is_packed = examples, devices is not None
        # For each example: each side's tokens, and then each side's scored ones.
        costs = np.array([_costs(each, at) for at, each in enumerate(examples)])
        order = np.random.default_rng(seed).permutation(len(costs))
        bins = balanced_bins(costs[order], math.ceil(len(costs) / batch_size))
        batches = [np.sort(order[each]) for each in bins]
        if devices is None:
            self._rows = [list(each[:, None]) for each in batches]
        else:
            tokens = costs[:, : costs.shape[1] // 2].sum(1)
            longest_row = max(_LONG_ROW, 4 * int(tokens.max()))
            count = devices * math.ceil(tokens.sum() / len(bins) / devices / longest_row)
            self._rows = [[x[row] for row in balanced_bins(costs[x], count)] for x in batches]
        loads = [np.max([costs[row].sum(0) for row in rows], 0) for rows in self._rows]
        self._widths, self._heights = _shared_shapes(np.array(loads), [*map(len, self._rows)])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        rows = [[self._examples[at] for at in row.tolist()] for row in self._rows[index]]
        rows += [[]] * (self._heights[index] - len(rows))
        names = _sides(self._examples[0])
        batch = {}
        for name, width, scored in zip(names, *np.split(self._widths[index], 2), strict=True):
            own = packed_rows([[x[name] if name else x for x in row] for row in rows], width)
            if scored < width:
                is_ignored = np.roll(own["labels"] == IGNORED_LABEL, -1, 1)
                order = np.argsort(is_ignored, 1, stable=True)
                own["scored_steps"] = order[:, :scored].astype(np.int32)
            if not self._is_packed:
                del own["segment_ids"]
            batch[name] = own
        return batch.get("", batch)


def _sides(example: Example) -> list[str]:
    return [""] if "input_ids" in example else ["chosen", "rejected"]


def _costs(example: Any, at: int) -> list[int]:
    try:
        sides = [example[name] if name else example for name in _sides(example)]
        tokens = [len(side["input_ids"]) for side in sides]
        labels = [np.asarray(side.get("labels", side["input_ids"])) for side in sides]
        if [x.shape for x in labels] != [(count,) for count in tokens] or 0 in tokens:
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"packing_loader got {example!r:.80} as example {at}, but expected a dict with a row "
            "of input_ids and as many labels, or such a dict under 'chosen' and 'rejected'."
        ) from None
    return tokens + [int(np.sum(x[1:] != IGNORED_LABEL)) for x in labels]


def _shared_shapes(loads: NDArray[Any], rows: list[int]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each shape compiles the step anew. So batches share one, unless they differ by over half."""
    levels = np.ceil(np.log2((loads / np.maximum(np.median(loads, 0), 1)).max(1) / 1.5).clip(0))
    widths, heights = np.empty_like(loads), np.array(rows)
    for level in np.unique(levels):
        widths[levels == level] = loads[levels == level].max(0)
        heights[levels == level] = heights[levels == level].max()
    return np.maximum(widths + -widths % _WIDTH_MULTIPLE, _WIDTH_MULTIPLE), heights
