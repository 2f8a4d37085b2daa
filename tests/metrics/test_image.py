import math

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from burnjax import metrics
from tests.helpers import normal
from tests.metrics.helpers import figures, named, trace


def noisy_pair(*shape):
    """Smooth images in about [0, 1], and copies that are darker, each with its own noise level."""
    clean = 0.5 + gaussian_filter(normal(*shape), 2, axes=(2, 3))
    levels = np.linspace(0.02, 0.2, shape[0], dtype=np.float32).reshape(-1, 1, 1, 1)
    return 0.8 * clean + levels * normal(*shape, seed=1), clean


def test_psnr_is_the_mean_over_images_and_bytes_do_not_wrap():
    targets = np.full((3, 1, 2, 2), 101, np.uint8)
    predictions = targets - np.uint8([100, 10, 0]).reshape(3, 1, 1, 1)
    found = figures([metrics.Psnr(1000, epsilon=1e-3)], predictions, targets, batch=5)
    assert found["psnr"] == pytest.approx((20 + 40 + 90) / 3)


def ssim_terms(x, y):
    """The paper's formula in float64, for a window of 3 and a range of 1."""

    def mean(z):
        return gaussian_filter(z, 1.5, mode="mirror", radius=1, axes=(2, 3))

    x, y = np.float64(x), np.float64(y)
    variance = mean(x**2) - mean(x) ** 2 + mean(y**2) - mean(y) ** 2
    luminance = (2 * mean(x) * mean(y) + 0.01**2) / (mean(x) ** 2 + mean(y) ** 2 + 0.01**2)
    return luminance, (2 * (mean(x * y) - mean(x) * mean(y)) + 0.03**2) / (variance + 0.03**2)


def test_ssim_follows_its_formula():
    pair = noisy_pair(3, 2, 8, 10)
    luminance, contrast = ssim_terms(*pair)
    coarse = ssim_terms(*(x.reshape(3, 2, 4, 2, 5, 2).mean((3, 5)) for x in pair))
    fine, coarse = contrast[..., 1:-1, 1:-1].mean((1, 2, 3)), np.prod(coarse, 0).mean((1, 2, 3))
    expected = {
        "ssim": (luminance * contrast).mean(),
        "ms_ssim": (fine**0.3 * coarse**0.7).mean(),
    }
    chosen = [
        metrics.Ssim(1, kernel_size=3),
        metrics.MsSsim(1, kernel_size=3, channels=2, betas=[0.3, 0.7]),
    ]
    assert figures(chosen, *pair, batch=5) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "peak", "options", "scales"),
    [
        ((3, 3, 177, 190), 1.0, {}, {}),
        (
            (4, 1, 40, 33),
            255.0,
            {"k1": 0.05, "k2": 0.1, "kernel_size": 7, "sigma": 0.8},
            {"betas": (0.6, 0.4)},
        ),
    ],
)
def test_image_metrics_agree_with_torchmetrics(torchmetrics, shape, peak, options, scales):
    import torch

    predictions, targets = (peak * x for x in noisy_pair(*shape))
    predictions[0] = peak - targets[0]  # A negative, whose contrast terms are below 0.
    pair, image = [torch.tensor(x).double() for x in (predictions, targets)], torchmetrics.image
    expected = {
        "psnr": image.peak_signal_noise_ratio(*pair, data_range=peak, dim=(1, 2, 3)).item(),
        "ssim": image.structural_similarity_index_measure(*pair, data_range=peak, **options).item(),
        "ms_ssim": image.multiscale_structural_similarity_index_measure(
            *pair, data_range=peak, **options, **scales
        ).item(),
    }
    chosen = [
        metrics.Psnr(peak),
        metrics.Ssim(peak, **options),
        metrics.MsSsim(peak, channels=shape[1], **options, **scales),
    ]
    assert figures(chosen, predictions, targets, batch=5) == pytest.approx(expected, rel=1e-5)


CLASSES = np.random.default_rng(0).integers(0, 3, (7, 4, 5))
LOGITS = normal(7, 4, 5, 3) + np.eye(3, dtype=np.float32)[CLASSES]


def masks(classes):
    return classes[:, None] == np.arange(3).reshape(1, 3, 1, 1)


@pytest.mark.parametrize(
    "pair", [(LOGITS, CLASSES), (masks(LOGITS.argmax(-1)), np.float32(masks(CLASSES)))]
)
def test_dice_is_the_pooled_f1_score_of_scikit_learn(sklearn, pair):
    pixels = CLASSES.ravel(), LOGITS.argmax(-1).ravel()
    expected = {
        "objects": sklearn.f1_score(*pixels, labels=[1, 2], average="micro"),
        "all": sklearn.f1_score(*pixels, average="micro"),
    }
    chosen = named(objects=metrics.Dice(), all=metrics.Dice(include_background=True))
    assert figures(chosen, *pair, batch=6) == pytest.approx(expected, rel=1e-8)


def test_dice_leaves_out_pixels_of_no_class_and_a_nan_is_wrong():
    logits = np.float32([[[0, 1], [0, 1], [0, np.nan], [1, 0]]])
    found = figures([metrics.Dice()], logits, np.uint8([[1, 255, 1, 0]]))
    assert found["dice"] == pytest.approx(2 * 1 / (2 + 2))
    assert metrics.Dice().value(np.array([0, 0, 0, 0, 1])) == 1  # Both masks are empty.


def test_class_numbers_are_not_taken_for_masks(capsys):
    assert math.isnan(figures([metrics.Dice()], CLASSES[:, None], CLASSES[:, None])["dice"])
    assert f"{(CLASSES == 2).sum()} pixels of its masks are neither" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("metric", "predictions", "targets", "message"),
    [
        (metrics.Psnr(1), np.zeros((2, 1, 4)), np.zeros((2, 4)), r"expected \(2, 4\)"),
        (metrics.Ssim(1), *np.zeros((2, 1, 16, 16, 3)), "If channels come last"),
        (metrics.Ssim(1), *np.zeros((2, 1, 16, 16)), r"\(batch, channels, height, width\)"),
        (metrics.MsSsim(1), *np.zeros((2, 1, 3, 175, 200)), "at least 176"),
        (metrics.MsSsim(1), *np.zeros((2, 1, 1, 176, 176)), "Set channels=1"),
        (metrics.Dice(), *np.zeros((2, 1, 4, 4), bool), r"mask\[:, None\]"),
        (metrics.Dice(), np.zeros((1, 1, 4, 4)), np.zeros((1, 1, 4, 4), int), "logits > 0"),
        (metrics.Dice(), np.zeros((1, 3, 4, 4)), np.zeros((1, 4, 4), int), "move classes last"),
    ],
)
def test_images_of_the_wrong_shape_are_refused(metric, predictions, targets, message):
    with pytest.raises(ValueError, match=message):
        trace(metric, predictions, targets)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sigma": 0}, "positive"), ({"kernel_size": 4}, "odd"), ({"betas": []}, "each scale")],
)
def test_a_window_or_scales_that_cannot_be(options, message):
    with pytest.raises(ValueError, match=message):
        metrics.MsSsim(1, **options)
