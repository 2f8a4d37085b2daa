"""Whisper in transformers."""

import zlib
from typing import Any

import torch
import transformers

from benchmarks.contenders.repeated import Repeated


def start(name: str, samples: Any, **options: Any) -> Repeated:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    extractor = processor.feature_extractor
    is_long = len(samples) > extractor.n_samples
    given = {"truncation": False, "padding": "longest"} if is_long else {}

    @torch.inference_mode()
    def step() -> int:
        inputs = extractor(samples, sampling_rate=16_000, return_tensors="pt", **given)
        tokens = model.generate(**inputs, return_timestamps=is_long, **options)[0]
        return zlib.crc32(processor.decode(tokens, skip_special_tokens=True).strip().encode())

    return Repeated(step)
