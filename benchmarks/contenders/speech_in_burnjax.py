"""Whisper in burnjax."""

import zlib
from typing import Any

from benchmarks.contenders.repeated import Repeated
from burnjax import models
from burnjax._utils.hub_library import hide_pytorch_from_transformers


def start(name: str, samples: Any, **options: Any) -> Repeated:
    hide_pytorch_from_transformers()  # As `burnjax transcribe` does.
    model = models.from_pretrained(name)
    return Repeated(lambda: zlib.crc32(models.transcribe(model, samples, **options).text.encode()))
