import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st

from burnjax import data


class Numbers:
    def __init__(self, count=None):
        self.count, self.epochs = count, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return itertools.islice(itertools.count(), self.count)


def flat(batches):
    return [item for batch in batches for item in batch.tolist()]


@given(st.integers(0, 40), st.integers(1, 7), st.integers(1, 50), st.booleans(), st.integers(0, 2))
def test_a_shuffled_stream_gives_each_item_once_and_resumes(count, size, buffer, drops, workers):
    loader = data.DataLoader(
        Numbers(count), size, shuffle_buffer=buffer, drop_last=drops, workers=workers
    )
    items = flat(loader.epoch(3))
    assert len(items) == len(set(items)) == count - count % size * drops
    assert all(item < place + buffer for place, item in enumerate(items))
    assert flat(loader.epoch(3, skip=2)) == items[2 * size :]


def test_the_order_follows_the_seed_and_the_epoch():
    stream = Numbers(50)
    loader = data.DataLoader(stream, 8, shuffle=True)
    first, second = flat(loader), flat(loader)
    assert stream.epochs == [0, 1]
    other_seed = flat(data.DataLoader(Numbers(50), 8, shuffle=True, seed=1))
    assert len({*map(tuple, (first, second, other_seed, range(50)))}) == 4
    assert first == flat(data.DataLoader(Numbers(50), 8, shuffle_buffer=1000))
    assert flat(data.DataLoader(Numbers(50), 8)) == list(range(50))


def test_an_endless_stream_is_augmented_as_a_list_is():
    options = {"augment": lambda x, rng: x + rng.random(), "transform": np.negative}
    endless = data.DataLoader(itertools.count(), 2, **options)
    assert flat(itertools.islice(endless, 3)) == flat(data.DataLoader(range(6), 2, **options))
    with pytest.raises(TypeError, match="has no length"):
        len(endless)


def test_an_option_for_the_other_kind_of_dataset_is_refused():
    with pytest.raises(ValueError, match="Pass shuffle=True"):
        data.DataLoader([1, 2], 2, shuffle_buffer=10)
    with pytest.raises(ValueError, match="cannot sort a stream"):
        data.DataLoader(Numbers(2), 2, lengths=[1, 1])
    with pytest.raises(ValueError, match="shuffle_buffer=0"):
        data.DataLoader(Numbers(2), 2, shuffle_buffer=0)


def test_items_that_do_not_stack_are_named_with_their_key():
    items = iter([{"x": [1]}, {"x": [1, 2]}])
    with pytest.raises(ValueError, match=r"Items 0 and 1 .* at \['x'\]"):
        next(iter(data.DataLoader(items, 2)))
