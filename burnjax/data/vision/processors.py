"""A pretrained model's own image processor, which transformers runs."""

import functools
import json
import tempfile
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from burnjax._utils.hub_files import files_of
from burnjax._utils.hub_library import import_transformers, muted
from burnjax.core import InputError
from burnjax.data.vision.images import Shape, read_rgb

_SETTINGS = "preprocessor_config.json"


class ImageProcessor:
    """Resizes, crops and normalizes images as their model expects. See `load_image_processor`.

    Attributes:
        settings: Its `preprocessor_config.json`.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self._processor = _loaded(json.dumps(settings))

    def __call__(self, images: Sequence[str | PathLike[str] | Image.Image]) -> NDArray[np.float32]:
        """Return `[len(images), 3, height, width]`, for paths or Pillow's images."""
        if isinstance(images, str | PathLike | Image.Image) or not len(images):
            raise TypeError(f"The processor got {images!r:.60}, but expected a list of images.")
        return np.stack([self._processed(image) for image in images]).astype(np.float32)

    def _pixels(self, path: Path) -> NDArray[np.uint8]:
        """Only resize and crop, which leaves a quarter of the bytes to cache."""
        return self._processed(path, do_rescale=False, do_normalize=False).astype(np.uint8)

    def _processed(self, image: Any, **options: bool) -> NDArray[Any]:
        rgb = image.convert("RGB") if isinstance(image, Image.Image) else read_rgb(Path(image))
        return np.asarray(self._processor([rgb], **options)["pixel_values"][0])

    @functools.cached_property
    def _shape(self) -> Shape:
        wide, tall = (self._processed(Image.new("RGB", x)).shape for x in ((48, 32), (32, 48)))
        if wide != tall:
            raise InputError(
                "The model's image processor keeps each image's proportions, but a batch needs "
                "one size. Set data.size."
            )
        return wide


def load_image_processor(
    path: str | PathLike[str], *, revision: str | None = None
) -> ImageProcessor:
    """Load a model's image processor, which gives the pixels of transformers' Pillow backend.

    It needs the extra `burnjax[hub]`, but no PyTorch. No code from the repository runs.

    Args:
        path: A model's folder, or its name on the Hub.
        revision: A branch, tag or commit on the Hub.
    """
    if not (settings := (files := files_of(path, revision)).image_processor()):
        files.first_of(_SETTINGS)
    return ImageProcessor(settings)


@functools.cache
def _loaded(settings: str) -> Any:
    transformers = import_transformers("A model's image processor")
    with tempfile.TemporaryDirectory() as folder, muted("transformers"):
        Path(folder, _SETTINGS).write_text(settings)
        has_backends = hasattr(transformers, "PilBackend")  # 5.3 calls that the slow processor.
        pillow = {"backend": "pil"} if has_backends else {"use_fast": False}
        try:
            return transformers.AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=False, **pillow
            )
        except Exception as error:  # The library raises no narrower type.
            reason = " ".join(str(error).replace(folder, "the model").split())
            raise InputError(f"Cannot use the model's image processor: {reason:.300}") from None
