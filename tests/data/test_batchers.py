import numpy as np
import pytest

from burnjax import data
from tests.helpers import assert_trees_equal


def test_sequences_are_padded_at_the_end_or_cut_and_labels_stacked():
    items = [(np.int16([1, 2]), 0), ([], 1), (np.int16([3, 4, 5, 6]), 2)]
    (batch,) = data.DataLoader(items, 3, batcher=data.PaddingBatcher(-1, max_length=3))
    assert_trees_equal(batch, (np.int16([[1, 2, -1], [-1, -1, -1], [3, 4, 5]]), np.arange(3)))


def test_few_lengths_occur_and_none_cuts_below_the_limit():
    batcher = data.PaddingBatcher(max_length=100)
    batches = [batcher([np.ones((steps, 2))]) for steps in range(120)]
    assert {batch.shape for batch in batches} == {(1, length, 2) for length in (16, 32, 64, 100)}
    assert [batch.sum() for batch in batches] == [2 * min(steps, 100) for steps in range(120)]


def test_kept_fields_are_not_padded():
    batch = data.PaddingBatcher(keep=("tags",))([{"tokens": [5, 6], "tags": [0, 1, 0]}])
    assert (batch["tokens"].shape, batch["tags"].tolist()) == ((1, 16), [[0, 1, 0]])
    assert [each.shape for each in data.PaddingBatcher(keep=(1,))([([5], [1])])] == [
        (1, 16),
        (1, 1),
    ]


@pytest.mark.parametrize(
    ("batcher", "items", "message"),
    [
        (data.PaddingBatcher(), [np.ones((2, 3)), np.ones((2, 4))], "first dim only"),
        (data.PaddingBatcher(256), [np.uint8([1])], "does not fit sequences of uint8"),
        (data.PaddingBatcher(0.5), [[1]], "does not fit"),
        (data.PaddingBatcher(keep=("tag",)), [{"tags": [1]}], r"fields \['tags'\]"),
    ],
)
def test_what_cannot_be_padded_is_refused(batcher, items, message):
    with pytest.raises(ValueError, match=message):
        batcher(items)
