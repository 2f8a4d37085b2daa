import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import data, models
from burnjax.cli import main
from burnjax.data._internal import feature_extractor, log_mel
from burnjax.models.beam_search import _top_k
from burnjax.models.spec_augment import SpecAugment
from burnjax.models.transcription import _Recording
from burnjax.testing.assertions import compiled
from tests.helpers import normal
from tests.models import whisper
from tests.models.hub import update
from tests.models.tiny import TOKENS, tiny

FEATURES = normal(1, 8, 100)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 16_000, 1), ("a.wav", 8000, 1), ("a.flac", 44_100, 2), ("a.ogg", 48_000, 2)],
)
def test_audio_of_any_rate_becomes_one_channel(tmp_path, monkeypatch, name, rate, channels):
    monkeypatch.setattr("burnjax.data.audio._BLOCK", 1000)
    samples = np.outer(whisper.tone(440, rate=rate), [1.5, 0.5] if channels == 2 else [1])
    whisper.write_audio(tmp_path / name, samples, rate)
    found = data.load_audio(tmp_path / name)
    assert (found.shape, found.dtype) == ((8000,), np.float32)
    limit = 0.03 if name == "a.ogg" else 1e-3  # Vorbis is lossy.
    np.testing.assert_allclose(found[400:-400], whisper.tone(440)[400:-400], atol=limit)


@pytest.mark.parametrize("length", [100, 16_001, 160_000, 160_170, 350_077])
def test_the_spectrogram_in_blocks_is_the_processors(length):
    extractor = feature_extractor({"feature_size": 8, "chunk_length": 1})
    samples = normal(length) * np.geomspace(1e-6, 1, length, dtype=np.float32)
    whole = {"padding": "longest", "truncation": False} if length > 16_000 else {}
    expected = extractor(samples, sampling_rate=16_000, **whole)["input_features"][0]
    np.testing.assert_allclose(log_mel(extractor, samples), expected, atol=1e-5)


@pytest.mark.parametrize(("samples", "message"), [([], "no samples"), ([np.nan], "not finite")])
def test_a_file_without_sound_is_refused(tmp_path, samples, message):
    whisper.write_audio(tmp_path / "a.wav", np.float32(samples), subtype="FLOAT")
    with pytest.raises(bj.InputError, match=message):
        data.load_audio(tmp_path / "a.wav")


@pytest.mark.parametrize(
    ("tokens", "segments", "seek"),
    [
        ([1, 2], [(0, 100, [1, 2])], 100),
        ([21, 1, 30, 30, 2, 40], [(2, 20, [1]), (20, 40, [2])], 100),
        ([21, 1, 30, 32, 2], [(2, 20, [1])], 20),
        ([21, 1, 30, 32], [(2, 20, [1])], 20),
        ([20, 20, 1], [(0, 100, []), (0, 100, [1])], 100),  # It must not read this window again.
    ],
)
def test_the_next_window_starts_after_the_last_whole_segment(tokens, segments, seek):
    (recording := _Recording(np.zeros((8, 300)), 3.0)).add(tokens, 20, 100)
    assert (recording.segments, recording.seek) == (segments, seek)


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config", {"decoder_layerdrop": 0.1}),
        ("generation_config", {"no_speech_threshold": 0.6}),
        ("generation_config", {"condition_on_prev_tokens": True}),
        ("generation_config", {"forced_decoder_ids": [[2, 12]]}),
        ("generation_config", {"no_repeat_ngram_size": 2}),
        ("preprocessor_config", {"dither": 0.1}),
    ],
)
def test_a_field_that_whisper_lacks_is_refused_by_name(tmp_path, file, fields):
    update(whisper.write_whisper(tmp_path) / f"{file}.json", **fields)
    with pytest.raises(ValueError, match=next(iter(fields))):
        models.transcribe(models.from_pretrained(tmp_path), whisper.tone(440))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.generate(FEATURES, 13), "expected 0 to 12"),
        (lambda x: x.generate(FEATURES[..., :90]), r"expected \(batch, 8, 100\)"),
        (lambda x: x.generate(FEATURES, task="sing"), "no task 'sing'"),
        (lambda x: x.generate(FEATURES, num_beams=0), "num_beams"),
        (lambda x: x.generate(FEATURES, num_beams=2, temperature=1.0), "does not sample"),
        (lambda x: models.transcribe(x, np.zeros(9, np.int16)), "one channel of floats"),
    ],
)
def test_a_bad_call_is_explained(tmp_path, call, message):
    with pytest.raises(ValueError, match=message):
        call(models.from_pretrained(whisper.write_whisper(tmp_path)))


def test_spec_augment_masks_whole_spans_in_training_only(key):
    config = models.SpecAugmentConfig(
        mask_time_prob=0.01, mask_time_length=5, mask_time_min_masks=1
    )
    layer, x = SpecAugment(config), np.ones((200, 2, 20), np.float32)
    masked = np.asarray(compiled(lambda key: layer.apply(x, key=key)[0])(key)) == 0
    starts = masked[:, 0].argmax(1)[:, None, None]
    assert (masked == ((np.arange(20) >= starts) & (np.arange(20) < starts + 5))).all()
    assert set(starts.ravel()) == set(range(16))
    assert layer.valid()(x) is x


def test_the_best_candidates_are_found_across_blocks():
    scores = normal(3, 2000)
    scores[0, 128:133] += 5
    values, places = jax.jit(_top_k, static_argnums=1)(scores, 6)
    assert places.tolist() == np.argsort(-scores)[:, :6].tolist()
    assert values.tolist() == (-np.sort(-scores)[:, :6]).tolist()


@pytest.mark.slow
def test_a_wide_enough_beam_search_finds_the_likeliest_text():
    model, every = tiny("t5"), np.indices((1, 13, 13)).reshape(3, -1).T
    log_probs = jax.nn.log_softmax(jax.jit(model)(TOKENS[[0] * len(every)], every))
    totals = np.take_along_axis(np.asarray(log_probs[:, :2]), every[:, 1:, None], 2).sum((1, 2))
    options = {"num_beams": 13, "stop_tokens": ()}
    assert (
        model.generate(TOKENS[:1], 2, **options)[0].tolist() == every[totals.argmax(), 1:].tolist()
    )
    streamed = [x.item() for x in model.stream(TOKENS[:1], 2, **options)]
    assert streamed == every[totals.argmax(), 1:].tolist()


@pytest.mark.slow
def test_the_command_writes_subtitles(tmp_path, capsys):
    folder, file = whisper.write_whisper(tmp_path, scale=0.5), tmp_path / "a.wav"
    whisper.write_audio(file, 0.1 * normal(40_000))
    segments = models.transcribe(models.from_pretrained(folder), file).segments
    assert len(segments) > 1
    assert main(["transcribe", str(folder), str(file), "--format", "srt"]) == 0
    clocks = [[f"00:00:{x:06.3f}".replace(".", ",") for x in each[:2]] for each in segments]
    assert capsys.readouterr().out.split("\n\n")[:-1] == [
        f"{at + 1}\n{' --> '.join(clocks[at])}\n{x.text}" for at, x in enumerate(segments)
    ]
