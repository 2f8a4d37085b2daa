"""Transcribing audio of any length with Whisper."""

import dataclasses
import functools
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnjax import data
from burnjax._utils.checks import integer
from burnjax._utils.hub_files import Files
from burnjax.core import InputError
from burnjax.core.dtypes import describe
from burnjax.models.assets import write_assets
from burnjax.models.families.whisper import Whisper
from burnjax.models.origin import Origin
from burnjax.models.sampling import Sampler
from burnjax.models.whisper_generation import DETECTED, whisper_tokens

Audio = str | PathLike[str] | ArrayLike

_FRAMES_PER_TIMESTAMP = 2  # The encoder's stride.


class Segment(NamedTuple):
    """A part of a transcript, with its start and end in seconds."""

    start: float
    end: float
    text: str


class Transcript(NamedTuple):
    """What `transcribe` returns.

    Attributes:
        text: All that was said.
        language: Its code, such as `"en"`, unless the model knows only one.
        segments: The parts of the text. Short audio has one, unless timestamps were asked for.
    """

    text: str
    language: str | None
    segments: list[Segment]


def transcribe(
    model: Whisper,
    audio: Audio | list[Audio],
    *,
    language: str | None = None,
    task: str | None = None,
    return_timestamps: bool | None = None,
    num_beams: int | None = None,
    batch_size: int = 8,
) -> Any:
    """Return the `Transcript` of some audio, or for a list a list of them.

    Audio longer than the model's window of 30 seconds is read as in transformers' sequential
    long-form decoding: each window starts where the last whole segment ended.

    Args:
        model: From `from_pretrained`, which keeps its processor and its tokenizer with it.
        audio: A file of any rate, or float `[samples]` at the model's rate, which is 16 kHz.
        language: As in `Whisper.generate`, like `task`, `return_timestamps` and `num_beams`.
        batch_size: The most files that are decoded together.
    """
    options = {"language": language, "task": task, "return_timestamps": return_timestamps}
    is_many = isinstance(audio, list | tuple) and not any(isinstance(x, float) for x in audio[:1])
    items: Any = audio if is_many else [audio]
    found = list(transcripts(model, items, batch_size, num_beams, **options))
    return found if is_many else found[0]


def transcripts(
    model: Whisper, items: Iterable[Audio], batch_size: int, num_beams: int | None, **options: Any
) -> Iterator[Transcript]:
    """Yield them in order, and hold the audio of only one batch."""
    from burnjax.data._internal import log_mel  # That module also loads Arrow.

    if not isinstance(model, Whisper):
        raise TypeError(f"transcribe got a {type(model).__name__} first, but expected a Whisper.")
    batch_size = integer("transcribe", "batch_size", batch_size, minimum=1)
    model = model.replace(config=model.config._generating(**options))
    extractor, tokenizer = _processor(model.origin or Origin())
    rate, window = extractor.sampling_rate, model.config.n_frames
    samples = (_samples(item, rate) for item in items)
    every = (_Recording(log_mel(extractor, x), len(x) / rate) for x in samples)
    while recordings := list(itertools.islice(every, batch_size)):
        while unread := [x for x in recordings if x.seek < x.features.shape[1]]:
            long = [x for x in unread if x.features.shape[1] > window]  # These need timestamps.
            long = long[
                : 1 << len(long).bit_length() >> 1
            ]  # They end one by one. Few sizes compile.
            config = model.config._generating(return_timestamps=bool(long) or None)
            _read_windows(model.replace(config=config), long or unread, num_beams)
        yield from (x.transcript(tokenizer, extractor.hop_length / rate) for x in recordings)


@dataclasses.dataclass
class _Recording:
    features: NDArray[np.float32]
    seconds: float
    seek: int = 0  # The frame at which the next window starts.
    language: str | None = None
    segments: list[tuple[int, int, list[int]]] = dataclasses.field(default_factory=list)

    def window(self, frames: int) -> NDArray[np.float32]:
        part = self.features[:, self.seek : self.seek + frames]
        return np.pad(part, [(0, 0), (0, frames - part.shape[1])])

    def add(self, tokens: list[int], first_timestamp: int, frames: int) -> None:
        """Keep a window's whole segments, and move on to where they end."""
        frames = min(frames, self.features.shape[1] - self.seek)
        times = [(x - first_timestamp) * _FRAMES_PER_TIMESTAMP for x in tokens]
        cuts = [at for at in range(1, len(times)) if min(times[at - 1 : at + 1]) >= 0]
        is_whole = not cuts or times[-2] < 0 <= times[-1] or not times[cuts[-1] - 1]
        for start, end in itertools.pairwise([0, *cuts, *[len(tokens)] * is_whole]):
            own = [time for time in times[start:end] if time >= 0]
            begins, ends = (own[0], own[-1]) if len(own) > 1 else (own[0] if own else 0, frames)
            text = [x for x in tokens[start:end] if x < first_timestamp]
            self.segments.append((self.seek + begins, self.seek + ends, text))
        self.seek += frames if is_whole else times[cuts[-1] - 1]

    def transcript(self, tokenizer: Any, seconds_per_frame: float) -> Transcript:
        def seconds(frame: int) -> float:
            return round(min(frame * seconds_per_frame, self.seconds), 2)

        def text(tokens: list[int]) -> str:
            return str(tokenizer._tokenizer.decode(tokens, skip_special_tokens=True)).strip()

        segments = [Segment(seconds(x), seconds(y), text(z)) for x, y, z in self.segments]
        whole = text([token for *_, tokens in self.segments for token in tokens])
        return Transcript(whole, self.language, [x for x in segments if x.text])


def _read_windows(model: Whisper, recordings: list[_Recording], num_beams: int | None) -> None:
    """Each recording keeps the language of its first window."""
    config: Any = model.config
    own, windows = config.generation, np.stack([x.window(config.n_frames) for x in recordings])
    codes = {token: name.strip("<|>") for name, token in own.lang_to_id}
    known = [dict(own.lang_to_id).get(f"<|{x.language}|>", DETECTED) for x in recordings]
    beams = own.num_beams if num_beams is None else num_beams
    sampler = Sampler.checked(None, 0, defaults=own, num_beams=beams)
    found = whisper_tokens(model, windows, None, sampler, np.array(known, np.int32))
    first_timestamp = (own.no_timestamps_token_id or config.vocab_size) + 1
    for recording, tokens, prompt in zip(recordings, *(x.tolist() for x in found), strict=True):
        recording.language = next((codes[x] for x in prompt if x in codes), None)
        written = itertools.takewhile(lambda x: x not in config.stop_tokens, tokens)
        recording.add(list(written), first_timestamp, config.n_frames)


def _samples(audio: Audio, rate: int) -> NDArray[np.float32]:
    if isinstance(audio, str | PathLike):
        return data.load_audio(audio, rate)
    samples = np.asarray(audio)
    if samples.ndim != 1 or samples.dtype.kind != "f" or not samples.size:
        raise InputError(
            f"transcribe got audio of {describe(samples)}, but expected a path, or one channel of "
            f"floats from -1 to 1, at {rate:,} Hz. data.load_audio gives that."
        )
    return samples.astype(np.float32)


@functools.lru_cache(maxsize=1)
def _processor(origin: Origin) -> tuple[Any, Any]:
    """Return the feature extractor and the tokenizer that a model came with."""
    from burnjax.data._internal import feature_extractor, feature_extractor_settings, read_tokenizer

    with tempfile.TemporaryDirectory() as name:
        config = {"config.json": json.dumps(origin.fields).encode()}
        write_assets(folder := Path(name), {**origin.assets, **config})
        try:
            settings = feature_extractor_settings(Files(folder))
            return feature_extractor(settings), read_tokenizer(Files(folder))
        except InputError as error:
            raise InputError(str(error).replace(name, "The model's folder")) from None
