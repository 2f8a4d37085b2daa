"""Post-processing of detections and masks, as in `burn-vision`.

These functions run on the host and return NumPy arrays, so they work outside `jax.jit` only.
"""

from burnjax._utils.exports import list_exports as _list_exports
from burnjax.vision.boxes import nms as nms
from burnjax.vision.components import (
    ConnectedStats as ConnectedStats,
    connected_components as connected_components,
    connected_components_with_stats as connected_components_with_stats,
)
from burnjax.vision.morphology import dilate as dilate, erode as erode

_list_exports(globals())
