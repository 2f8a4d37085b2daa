"""The connected components of a mask."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from burnjax.core.dtypes import describe


class ConnectedStats(NamedTuple):
    """Vectors that are indexed by label. Their first entries, for the background, are 0.

    Attributes:
        area: Each component's number of pixels.
        top: Its first row.
        left: Its first column.
        right: Its last column.
        bottom: Its last row.
    """

    area: NDArray[np.intp]
    top: NDArray[np.intp]
    left: NDArray[np.intp]
    right: NDArray[np.intp]
    bottom: NDArray[np.intp]


def connected_components(mask: ArrayLike, connectivity: Literal[4, 8] = 8) -> NDArray[np.int32]:
    """Label the true regions of a `[height, width]` mask from 1, in row-major order.

    The background is 0. With a `connectivity` of 4, pixels that meet only at a corner are apart.

    >>> vision.connected_components(np.eye(2, dtype=bool), connectivity=4).tolist()
    [[1, 0], [0, 2]]
    """
    pixels = np.asarray(mask)
    if pixels.ndim != 2 or pixels.dtype != bool:
        raise ValueError(
            f"connected_components got a mask of {describe(pixels)}, but expected "
            "bool[height, width]. Pass one image at a time, as in `image > 0`."
        )
    if connectivity not in (4, 8):
        raise ValueError(
            f"connected_components got connectivity={connectivity!r}, but expected 4 or 8."
        )
    labels = np.zeros(pixels.shape, np.int32)
    if pixels.size:
        ndimage.label(pixels, ndimage.generate_binary_structure(2, connectivity // 4), labels)
    return labels


def connected_components_with_stats(
    mask: ArrayLike, connectivity: Literal[4, 8] = 8
) -> tuple[NDArray[np.int32], ConnectedStats]:
    """Return what `connected_components` does, and each component's area and bounds.

    >>> vision.connected_components_with_stats(np.eye(2, dtype=bool))[1].area.tolist()
    [0, 2]
    """
    labels = connected_components(mask, connectivity)
    spans = ndimage.find_objects(labels) if labels.size else []
    bounds = [(0, 0, 0, 0), *((y.start, x.start, x.stop - 1, y.stop - 1) for y, x in spans)]
    return labels, ConnectedStats(np.bincount(labels[labels > 0], minlength=1), *np.array(bounds).T)
