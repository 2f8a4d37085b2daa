"""Non-maximum suppression."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnjax._utils.checks import integer, scalar


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float = 0.5,
    *,
    score_threshold: float = -math.inf,
    max_output_boxes: int | None = None,
) -> NDArray[np.intp]:
    """Return the indices of the boxes that no better box overlaps too much, best first.

    Args:
        boxes: `[count, 4]` corners, as `(x1, y1, x2, y2)`.
        scores: `[count]`. Of equal scores, the first ranks higher.
        iou_threshold: A kept box suppresses those whose intersection over union with it is above
            this.
        score_threshold: Boxes with a lower score are dropped.
        max_output_boxes: The most to keep.

    >>> vision.nms([[0, 0, 4, 4], [1, 0, 4, 4], [5, 5, 6, 6]], [0.8, 0.9, 0.1]).tolist()
    [1, 2]
    """
    corners, ranks = np.asarray(boxes, np.float64), np.asarray(scores, np.float64)
    if ranks.ndim != 1 or corners.shape != (len(ranks), 4):
        raise ValueError(
            f"nms got boxes of shape {corners.shape} and scores of shape {ranks.shape}, but "
            "expected (count, 4) and (count,)."
        )
    starts, ends = corners[:, :2], corners[:, 2:]
    if (wrong := np.flatnonzero(~(starts <= ends).all(1) | np.isnan(ranks))).size:
        raise ValueError(
            f"nms got box {wrong[0]} as {corners[wrong[0]].tolist()} with the score "
            f"{ranks[wrong[0]]}, but expected x1 <= x2, y1 <= y2 and no NaN. To a box of "
            "(x, y, width, height), add x and y."
        )
    scalar("nms", "iou_threshold", iou_threshold, 0, 1)
    scalar("nms", "score_threshold", score_threshold)
    if max_output_boxes is not None:
        integer("nms", "max_output_boxes", max_output_boxes, minimum=1)
    areas, order, kept = (ends - starts).prod(1), np.argsort(-ranks, kind="stable"), list[int]()
    order = order[ranks[order] >= score_threshold]
    while order.size and len(kept) != max_output_boxes:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(ends[best], ends[order]) - np.maximum(starts[best], starts[order])
        shared = sides.clip(0).prod(1)
        order = order[shared <= iou_threshold * (areas[best] + areas[order] - shared)]
    return np.array(kept, np.intp)
