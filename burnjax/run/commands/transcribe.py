"""`burnjax transcribe`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from burnjax import models, nn
from burnjax.core import InputError
from burnjax.models._internal import find_pretrained, holds_run, transcripts
from burnjax.run.config.data.speech import audio_files
from burnjax.run.trained import load_run

_BATCH_SIZE = 8


def transcribe(
    source: Path,
    paths: Sequence[Path],
    format: str = "text",
    *,
    num_beams: int | None = None,
    quantize: int | None = None,
    revision: str | None = None,
    timestamps: bool = False,
    **options: Any,
) -> Iterator[str]:
    """Yield the lines to print. All the files are opened before the model is."""
    files = [file for path in paths for file in audio_files(path)]
    if format == "srt" and len(files) > 1:
        raise InputError(f"--format srt takes one file, but got {len(files):,}. Use jsonl.")
    model = _model(source, revision)
    options["return_timestamps"] = timestamps or format == "srt" or None
    try:
        model = nn.quantize(model, quantize) if quantize else model
        found = transcripts(model, files, _BATCH_SIZE, num_beams, **options)
        for file, each in zip(files, found, strict=True):
            if format == "jsonl":
                segments = [segment._asdict() for segment in each.segments]
                yield json.dumps({"input": str(file), **each._asdict(), "segments": segments})
            elif format == "srt":
                for number, (start, end, text) in enumerate(each.segments, 1):
                    yield f"{number}\n{_clock(start)} --> {_clock(end)}\n{text}\n"
            else:
                timed = [f"[{_clock(x)} --> {_clock(y)}] {text}" for x, y, text in each.segments]
                for line in timed if timestamps else [each.text]:
                    yield f"{file}: " * (len(files) > 1) + line
    except ValueError as error:
        raise InputError(str(error)) from None


def _model(source: Path, revision: str | None) -> models.Whisper:
    if revision is not None and source.exists():
        raise InputError(f"--revision is for a name on the Hub, but {source} is a folder.")
    if holds_run(source):
        model: Any = load_run(source).model
    elif find_pretrained(source.as_posix(), revision).family.config_class is models.WhisperConfig:
        model = models.from_pretrained(source.as_posix(), revision=revision)
    else:
        model = None
    if not isinstance(model, models.Whisper):
        raise InputError(f"{source} is no Whisper, such as openai/whisper-tiny.")
    return model


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02},{rest % 1000:03}"
