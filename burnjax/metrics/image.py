"""Image metrics: PSNR, SSIM and MS-SSIM. Each is the mean of the images' own scores."""

import abc
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax import ops
from burnjax._utils.checks import check_rank, check_shape, integer, scalar
from burnjax.core.dtypes import upcast
from burnjax.metrics.base import Ratio


class _ImageMetric(Ratio):
    higher_is_better = True

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Array:
        check_shape(type(self).__name__, "predictions", predictions, targets.shape)
        scores = self._scores(*(upcast(jnp.asarray(x)) for x in (predictions, targets)))
        return jnp.stack([jnp.where(rows, scores, 0).sum(), rows.sum()])

    @abc.abstractmethod
    def _scores(self, x: Array, y: Array) -> Array:
        """Return one score for each image."""

    def _positive(self, name: str, value: float) -> float:
        kind = type(self).__name__
        scalar(kind, name, value)
        if not 0 < value < math.inf:
            raise ValueError(f"{kind} got {name}={value}, but expected a positive number.")
        return float(value)


class Psnr(_ImageMetric):
    """The peak signal-to-noise ratio (PSNR) in dB: `10 * log10(max_pixel_val² / MSE)`.

    Predictions and targets are `[batch, ...]`, of the same shape. The result is the mean of each
    image's PSNR. Its name is `psnr`.

    Args:
        max_pixel_val: The data range, such as 1.0 or 255.
        epsilon: A floor for the MSE, so that a perfect image has a finite score.

    >>> metric, images = metrics.Psnr(255), np.zeros((1, 3, 8, 8))
    >>> round(metric.value(metric.measure(images + 2.55, images, rows=np.array([True]))), 3)
    40.0
    """

    name = "psnr"

    def __init__(self, max_pixel_val: float, epsilon: float = 1e-10) -> None:
        self.max_pixel_val = self._positive("max_pixel_val", max_pixel_val)
        self.epsilon = self._positive("epsilon", epsilon)

    def _scores(self, x: Array, y: Array) -> Array:
        mse = jnp.maximum(((x - y) ** 2).mean(range(1, x.ndim)), self.epsilon)
        return 20 * math.log10(self.max_pixel_val) - 10 * jnp.log10(mse)


class Ssim(_ImageMetric):
    """The structural similarity index (SSIM) of Wang et al. (2004), which is 1 for equal images.

    Predictions and targets are `[batch, channels, height, width]`. The window is Gaussian, and the
    images are reflected at their edges, as in torchmetrics. Its name is `ssim`.

    Args:
        pixel_range: The data range, such as 1.0 or 255.
        k1: `(k1 * pixel_range)²` keeps the luminance term stable in dark regions.
        k2: `(k2 * pixel_range)²` keeps the contrast and structure term stable in flat ones.
        kernel_size: The window's side, which is odd.
        sigma: The window's standard deviation.
    """

    name = "ssim"

    def __init__(
        self,
        pixel_range: float,
        k1: float = 0.01,
        k2: float = 0.03,
        kernel_size: int = 11,
        sigma: float = 1.5,
    ) -> None:
        kind = type(self).__name__
        self.pixel_range = self._positive("pixel_range", pixel_range)
        self.k1, self.k2 = self._positive("k1", k1), self._positive("k2", k2)
        self.kernel_size = integer(kind, "kernel_size", kernel_size, minimum=1)
        self.sigma = self._positive("sigma", sigma)
        if kernel_size % 2 == 0:
            raise ValueError(f"{kind} got kernel_size={kernel_size}, but expected an odd number.")

    def _scores(self, x: Array, y: Array) -> Array:
        self._check_images(x, self.kernel_size, "kernel_size")
        return self._ssim(x, y)

    def _check_images(self, x: Array, min_side: int, to_lower: str) -> None:
        kind = type(self).__name__
        check_rank(kind, "images", x, "batch", "channels", "height", "width")
        if min(x.shape[2:]) < min_side:
            raise ValueError(
                f"{kind} got images of shape {x.shape}, but expected (batch, channels, height, "
                f"width) with sides of at least {min_side}. If channels come last, pass "
                f"jnp.moveaxis(x, -1, 1); otherwise lower {to_lower}."
            )

    def _ssim(self, x: Array, y: Array) -> Array:
        edges = [(0, 0)] * 2 + [(self.kernel_size // 2,) * 2] * 2
        luminance, contrast = self._maps(*(jnp.pad(each, edges, "reflect") for each in (x, y)))
        return (luminance * contrast).mean((1, 2, 3))

    def _maps(self, x: Array, y: Array) -> tuple[Array, Array]:
        """The luminance term and the contrast-structure term, of each window that fits."""
        c1, c2 = ((k * self.pixel_range) ** 2 for k in (self.k1, self.k2))
        moments = jnp.concatenate([x, y, x * x + y * y, x * y], 1)  # One blur compiles sooner.
        mu_x, mu_y, squares, products = jnp.split(self._blur(moments), 4, 1)
        mu_squares, mu_product = mu_x * mu_x + mu_y * mu_y, mu_x * mu_y
        variances, covariance = squares - mu_squares, products - mu_product
        return (2 * mu_product + c1) / (mu_squares + c1), (2 * covariance + c2) / (variances + c2)

    def _blur(self, x: Array) -> Array:
        """Sums of shifted images, which a GPU does not round as it does a convolution."""
        offsets = np.arange(self.kernel_size) - self.kernel_size // 2
        gaussian = np.exp(-0.5 * (offsets / self.sigma) ** 2)
        window = (gaussian / gaussian.sum()).tolist()
        for dim in (2, 3):
            size = x.shape[dim] - self.kernel_size + 1
            taps = [w * lax.slice_in_dim(x, at, at + size, axis=dim) for at, w in enumerate(window)]
            x = sum(taps[1:], taps[0])
        return x


class MsSsim(Ssim):
    """Multi-scale SSIM (MS-SSIM) of Wang et al. (2003), which halves the images between scales.

    It is the product of each scale's contrast-structure term, and the last one's SSIM, each raised
    to its beta. A negative term counts as 0. Five scales need sides of 16 times `kernel_size`. Its
    inputs and other arguments are those of `Ssim`. Its name is `ms_ssim`.

    Args:
        channels: How many the images have.
        betas: The exponent of each scale, from the finest.
    """

    name = "ms_ssim"

    def __init__(
        self,
        pixel_range: float,
        k1: float = 0.01,
        k2: float = 0.03,
        kernel_size: int = 11,
        sigma: float = 1.5,
        channels: int = 3,
        betas: Sequence[float] = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333),
    ) -> None:
        super().__init__(pixel_range, k1, k2, kernel_size, sigma)
        self.channels = integer("MsSsim", "channels", channels, minimum=1)
        self.betas = tuple(map(float, betas))
        if not any(self.betas) or not all(0 <= beta < math.inf for beta in self.betas):
            raise ValueError(
                f"MsSsim got betas={betas}, but expected an exponent of 0 or more for each scale, "
                "and at least one above 0."
            )

    def _scores(self, x: Array, y: Array) -> Array:
        min_side = self.kernel_size * 2 ** (len(self.betas) - 1)
        self._check_images(x, min_side, "kernel_size or the number of betas")
        if x.shape[1] != self.channels:
            raise ValueError(
                f"MsSsim got images of shape {x.shape}, but expected {self.channels} channels on "
                f"dim 1. Set channels={x.shape[1]}."
            )
        terms = []
        for _ in self.betas[:-1]:
            terms.append(self._maps(x, y)[1].mean((1, 2, 3)))
            x, y = ops.avg_pool2d(x, 2), ops.avg_pool2d(y, 2)
        terms.append(self._ssim(x, y))
        return (jnp.maximum(jnp.stack(terms, 1), 0) ** jnp.array([self.betas])).prod(1)
