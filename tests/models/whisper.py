"""A tiny Whisper's folder, whose window is one second, and audio for it."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers

from burnjax import models
from tests.helpers import drawn

WORDS = ["<unk>", "low", "high", "tone", "noise", "a", "."]
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(7, 14)
VOCAB_SIZE, RATE = NO_TIMESTAMPS + 52, 16_000
GENERATION = {
    "decoder_start_token_id": START,
    **dict.fromkeys(("eos_token_id", "pad_token_id", "bos_token_id"), END),
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
    "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    "suppress_tokens": [0, *range(START, NO_TIMESTAMPS)],
    "begin_suppress_tokens": [6, END],
    "max_initial_timestamp_index": 5,
    "max_length": 16,
}
CONFIG = models.WhisperConfig(
    VOCAB_SIZE,
    n_mels=8,
    n_frames=100,
    max_length=16,
    d_model=16,
    d_ff=24,
    n_heads=2,
    n_layers=1,
    decoder_start_token=START,
    pad_token=END,
    stop_tokens=[END],
)


def write_processor(folder, **generation):
    names = [*WORDS, *(f"<|{name}|>" for name in SPECIAL)]
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(names)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(names[len(WORDS) :])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": names[END]},
        "preprocessor_config": {"feature_size": 8, "chunk_length": 1},
        "generation_config": {k: x for k, x in (GENERATION | generation).items() if x is not None},
    }
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return folder


def write_whisper(folder, scale=0.1, **generation):
    models.save_pretrained(drawn(lambda: CONFIG.init(jax.random.key(0)), scale=scale), folder)
    return write_processor(Path(folder), **generation)


def tone(hertz, seconds=0.5, rate=RATE):
    return np.float32(0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate))


def write_audio(path, samples, rate=RATE, **options):
    pytest.importorskip("soundfile", reason="Install burnjax[audio].").write(
        path, samples, rate, **options
    )
