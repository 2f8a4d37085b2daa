import itertools

import numpy as np
import pytest

from burnjax import InputError, data

IMAGE = np.arange(1, 25, dtype=np.uint8).reshape(2, 3, 4)
IMAGE.flags.writeable = False


def outcomes(**options):
    augment, rng = data.Augmentation(**options), np.random.default_rng(0)
    return {augment(IMAGE, rng).tobytes() for _ in range(200)}


def test_nothing_changes_by_default():
    image, label = data.Augmentation()((IMAGE, 7), np.random.default_rng(0))
    assert (image.tolist(), label) == (IMAGE.tolist(), 7)


def test_crop_gives_every_window_of_the_padded_image():
    padded = np.pad(IMAGE, [(0, 0), (1, 1), (1, 1)])
    corners = itertools.product(range(3), repeat=2)
    assert outcomes(crop=1) == {padded[:, y : y + 3, x : x + 4].tobytes() for y, x in corners}


def test_flip_mirrors_left_to_right():
    assert outcomes(flip=True) == {IMAGE.tobytes(), np.flip(IMAGE, 2).tobytes()}


def test_cutout_blanks_a_square_at_any_pixel():
    rows, columns = np.indices((3, 4))
    squares = (
        np.isin(rows, [y - 1, y]) & np.isin(columns, [x - 1, x]) for y, x in np.ndindex(3, 4)
    )
    assert outcomes(cutout=2) == {np.where(square, 0, IMAGE).tobytes() for square in squares}


@pytest.mark.parametrize(
    ("options", "item", "message"),
    [({}, IMAGE[0], "channels, height, width"), ({"crop": 3}, IMAGE, "crop=3.*less than 3")],
)
def test_items_that_do_not_suit_are_refused(options, item, message):
    with pytest.raises(InputError, match=message):
        data.Augmentation(**options)(item, np.random.default_rng(0))
