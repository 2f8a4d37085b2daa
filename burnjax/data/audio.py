"""Audio files, and the log-mel spectrograms that a speech model reads."""

import contextlib
import functools
import importlib
import json
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax._utils.checks import integer
from burnjax._utils.hub_files import Files
from burnjax._utils.hub_library import import_transformers
from burnjax.core import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf")

_BLOCK = 2**20  # In frames. Only the resampled mono audio is held whole.
_WINDOWS_PER_BLOCK = 10
_DYNAMIC_RANGE = 2  # The 80 dB below the loudest bin that the processor keeps, in its own units.
_SETTINGS = "feature_size sampling_rate hop_length chunk_length n_fft padding_value padding_side"


def load_audio(path: str | PathLike[str], sampling_rate: int = 16_000) -> NDArray[np.float32]:
    """Return a file's `[samples]` at that rate, from -1 to 1, with its channels averaged.

    It reads what libsndfile does, such as WAV, FLAC, MP3, Ogg Vorbis and Opus, and needs the extra
    `burnjax[audio]`.
    """
    rate = integer("load_audio", "sampling_rate", sampling_rate, minimum=1)
    with _opened(Path(path)) as file:
        stream, parts = _library("soxr").ResampleStream(file.samplerate, rate, 1), []
        while len(block := file.read(_BLOCK, "float32", always_2d=True).mean(1)):
            parts.append(block if file.samplerate == rate else stream.resample_chunk(block))
        parts.append(stream.resample_chunk(block, last=True))
    samples: NDArray[np.float32] = np.concatenate(parts)
    if not len(samples) or not np.isfinite(samples).all():
        found = "samples that are not finite" if len(samples) else "no samples"
        raise InputError(f"{path} has {found}, but expected audio.")
    return samples


def audio_seconds(path: Path) -> float:
    """Read only the header."""
    with _opened(path) as file:
        return float(file.frames / file.samplerate)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = _library("soundfile")
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"Cannot read {path} as WAV, FLAC, MP3, Ogg or the like: {error.error_string} Convert "
            "other formats first, as with `ffmpeg -i talk.m4a talk.flac`."
        ) from None


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise InputError(
            f"Audio needs {name} ({error}). Run `pip install 'burnjax[audio]'`."
        ) from None


def feature_extractor_settings(files: Files) -> dict[str, Any]:
    """Return those of a Whisper's processor."""
    fields = files.settings("processor_config.json").get("feature_extractor")
    fields = fields or files.settings("preprocessor_config.json")
    if not fields:
        raise InputError(
            f"{files.folder} has no preprocessor_config.json, which says how its audio is "
            "prepared. Save its processor beside it."
        )
    for name, usual in (("feature_extractor_type", "WhisperFeatureExtractor"), ("dither", 0)):
        if fields.get(name, usual) != usual:
            raise InputError(
                f"The processor of {files.folder} has {name}={fields[name]!r}, but burnjax has "
                f"only {usual!r}."
            )
    return {name: fields[name] for name in _SETTINGS.split() if name in fields}


def feature_extractor(settings: Mapping[str, Any]) -> Any:
    return _feature_extractor(json.dumps(settings))


@functools.cache
def _feature_extractor(settings: str) -> Any:
    return import_transformers("Audio").WhisperFeatureExtractor(**json.loads(settings))


def log_mel(extractor: Any, samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `[bins, frames]` features. Audio shorter than the model's window is padded to it."""
    padding = "max_length" if len(samples) <= extractor.n_samples else "longest"
    options = {"sampling_rate": extractor.sampling_rate, "padding": padding, "truncation": False}
    # The processor would take 2 GB for each hour, so it gets blocks that overlap by a window.
    hop, parts = extractor.hop_length, []
    size, margin = _WINDOWS_PER_BLOCK * extractor.nb_max_frames, -(-extractor.n_fft // hop)
    for start in range(0, max(len(samples) // hop, 1), size):
        before = min(start, margin)
        block = samples[(start - before) * hop : (start + size + margin) * hop]
        parts.append(extractor(block, **options)["input_features"][0][:, before : before + size])
    features = np.concatenate(parts, 1, dtype=np.float32)
    return np.asarray(np.maximum(features, features.max() - _DYNAMIC_RANGE))
