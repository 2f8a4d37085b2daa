import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from burnjax import vision


@pytest.mark.parametrize("seed", range(5))
def test_nms_keeps_the_boxes_of_torchvision(seed):
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    rng = np.random.default_rng(seed)
    starts, scores = rng.uniform(0, 10, (200, 2)), rng.normal(size=200)
    boxes, threshold = np.hstack([starts, starts + rng.uniform(0, 6, (200, 2))]), seed / 5
    expected = theirs.nms(torch.tensor(boxes), torch.tensor(scores), threshold)
    assert vision.nms(boxes, scores, threshold).tolist() == expected.tolist()


def test_nms_has_its_limits():
    boxes, scores = jnp.array([[0, 0, 2, 2], [0, 0, 2, 1], [3, 3, 3, 3]]), [0.5, 0.5, -1]
    assert vision.nms(boxes, scores).tolist() == [0, 1, 2]  # An overlap of just the threshold.
    assert vision.nms(boxes, scores, 0.49).tolist() == [0, 2]
    assert vision.nms(boxes, scores, score_threshold=0.5).tolist() == [0, 1]
    assert vision.nms(boxes, scores, max_output_boxes=1).tolist() == [0]
    assert vision.nms(np.zeros((0, 4)), []).tolist() == []


def test_components_have_their_labels_and_bounds():
    mask = np.array([[0, 0, 1, 1], [1, 0, 0, 1], [0, 1, 0, 0]], bool)
    labels, stats = vision.connected_components_with_stats(mask)
    assert labels.tolist() == [[0, 0, 1, 1], [2, 0, 0, 1], [0, 2, 0, 0]]
    assert np.array(stats).T.tolist() == [[0] * 5, [3, 0, 2, 3, 1], [2, 1, 0, 1, 2]]
    assert vision.connected_components(mask, 4)[2, 1] == 3
    for empty in (mask & False, mask[:0]):
        assert np.array(vision.connected_components_with_stats(empty)[1]).tolist() == [[0]] * 5


PADS = {
    "constant": "constant",
    "replicate": "edge",
    "reflect": "symmetric",
    "reflect101": "reflect",
}


@pytest.mark.parametrize("border", PADS)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float32, jnp.bfloat16])
def test_morphology_takes_the_extreme_under_the_kernel(border, dtype):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 2 if dtype is bool else 99, (2, 5, 6)).astype(dtype)
    kernels = np.ones((3, 3), bool), np.ones((2, 4), bool), np.tri(4, 3, dtype=bool)
    ops = (vision.erode, np.min, np.inf), (vision.dilate, np.max, -np.inf)
    for kernel, (op, extreme, neutral) in itertools.product(kernels, ops):
        widths = [(0, 0), *((n // 2, (n - 1) // 2) for n in kernel.shape)]
        fill = {"constant_values": neutral} if border == "constant" else {}
        expected = image.astype(float)
        for _ in range(2):
            padded = np.pad(expected, widths, PADS[border], **fill)
            windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape, (1, 2))
            expected = extreme(windows[..., kernel], -1)
        found = op(image, kernel, iterations=2, border_type=border)
        assert found.dtype == dtype
        assert found.astype(float).tolist() == expected.tolist()


def test_a_constant_border_takes_its_value():
    assert vision.erode([[5, 6, 7]], np.ones((1, 3)), border_value=0).tolist() == [[0, 5, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vision.nms([[0, 0, 1, 1]], [1, 2]), r"\(count, 4\)"),
        (lambda: vision.nms([[5, 5, 1, 1]], [1]), "box 0 .* x1 <= x2"),
        (lambda: vision.nms([[0, 0, 1, 1]], [np.nan]), "no NaN"),
        (lambda: vision.nms([[0, 0, 1, 1]], [1], 50), "from 0 to 1"),
        (lambda: vision.connected_components(np.ones((2, 2))), "image > 0"),
        (lambda: vision.connected_components(np.ones((2, 2), bool), 6), "4 or 8"),
        (lambda: vision.erode([[1]], [[0]]), "at least one true"),
        (lambda: vision.erode([[np.nan]], [[1]]), "NaN"),
        (lambda: vision.dilate([[1]], [[1]], border_type="wrap"), "no border_type"),
        (lambda: vision.dilate([[1]], [[1]], border_type="reflect", border_value=1), "constant"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
