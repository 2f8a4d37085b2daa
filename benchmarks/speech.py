"""Transcribing with Whisper beside transformers, from the samples to the text."""

import argparse
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import measuring
from burnjax import data

_RATE = 16_000
_STORY = """The train left the station early in the morning. We were sitting by the window and
looking at the fields. After an hour the sun came out, and the children started to play a game of
cards. My brother wanted to read his book, but it was too loud. At noon we arrived in the city,
where our friends were waiting for us. They took us to a small restaurant near the river. The food
was very good, and nobody wanted to leave. In the afternoon we visited the museum and the old
church. When the evening came, we walked back to the hotel and went to bed. The next day it was
raining, so we stayed inside and wrote letters to our family."""


def _spoken() -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        path, text = Path(folder, "story.wav"), " ".join(_STORY.split())
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
        return data.load_audio(path, _RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--audio", type=Path, help="default: 44 seconds that espeak-ng speaks")
    parser.add_argument("--seconds", type=float, help="take only the first so many")
    parser.add_argument("--language", help="default: detected")
    parser.add_argument("--num-beams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    samples = data.load_audio(args.audio, _RATE) if args.audio else _spoken()
    samples = samples[: args.seconds and round(args.seconds * _RATE)]
    options = {"language": args.language, "num_beams": args.num_beams}
    starts = {
        name: functools.partial(
            measuring.start_in, f"speech_in_{name}", "start", args.model, samples, **options
        )
        for name in ("burnjax", "torch")
    }
    results = measuring.take_turns(starts, args.rounds)
    assert results["burnjax"]["losses"] == results["torch"]["losses"], "They wrote other texts."
    measuring.report(results, "torch", "x real time", len(samples) / _RATE)


if __name__ == "__main__":
    main()
