"""Erosion and dilation, with OpenCV's conventions."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from burnjax._utils.checks import check_choice, integer
from burnjax.core.dtypes import describe, is_float

BorderType = Literal["constant", "replicate", "reflect", "reflect101"]

_MODES = {
    "constant": "constant",
    "replicate": "nearest",
    "reflect": "reflect",
    "reflect101": "mirror",
}


def erode(
    image: ArrayLike,
    kernel: ArrayLike,
    *,
    iterations: int = 1,
    border_type: BorderType = "constant",
    border_value: float | None = None,
) -> NDArray[Any]:
    """Give each pixel the least value under a kernel that is centred on it.

    Args:
        image: `[..., height, width]` bools or numbers. Channels come first, as in the ops.
        kernel: The structuring element, `[rows, columns]`, which is true at the pixels to read.
            Its centre is at `[rows // 2, columns // 2]`.
        iterations: How often to apply it.
        border_type: What lies outside the image. `"reflect"` repeats the outermost pixel, and
            `"reflect101"` does not.
        border_value: That of a constant border. By default, one that changes no result.

    >>> vision.erode([[5, 1, 7, 8]], np.ones((1, 3), bool)).tolist()
    [[1, 1, 1, 7]]
    """
    return _filtered("erode", image, kernel, iterations, border_type, border_value)


def dilate(
    image: ArrayLike,
    kernel: ArrayLike,
    *,
    iterations: int = 1,
    border_type: BorderType = "constant",
    border_value: float | None = None,
) -> NDArray[Any]:
    """Give each pixel the greatest value under the kernel, which is not flipped. See `erode`.

    >>> vision.dilate([[5, 1, 7, 8]], np.ones((1, 3), bool)).tolist()
    [[5, 7, 8, 8]]
    """
    return _filtered("dilate", image, kernel, iterations, border_type, border_value)


def _filtered(
    op: str, image: ArrayLike, kernel: ArrayLike, iterations: int, border: str, value: float | None
) -> NDArray[Any]:
    pixels, footprint = np.asarray(image), np.asarray(kernel)
    if pixels.ndim < 2 or footprint.ndim != 2 or not footprint.any():
        raise ValueError(
            f"{op} got an image of {describe(pixels)} and a kernel of {describe(footprint)}, but "
            "expected (..., height, width), and (rows, columns) with at least one true cell."
        )
    check_choice(op, "border_type", border, list(_MODES))
    if value is not None and border != "constant":
        raise ValueError(f"{op} got a border_value, which needs border_type='constant'.")
    if is_float(pixels) and np.isnan(pixels).any():
        raise ValueError(f"{op} got an image with a NaN. Fill those, as np.nan_to_num does.")
    if value is None and pixels.size:
        value = float(pixels.max() if op == "erode" else pixels.min())
    extreme = ndimage.minimum_filter if op == "erode" else ndimage.maximum_filter
    is_narrow = is_float(pixels) and pixels.itemsize < 4  # SciPy has no such floats.
    result = pixels.astype(np.float32) if is_narrow else pixels
    for _ in range(integer(op, "iterations", iterations, minimum=1)):
        result = extreme(
            result, footprint=footprint != 0, mode=_MODES[border], cval=value or 0, axes=(-2, -1)
        )
    return result.astype(pixels.dtype)
