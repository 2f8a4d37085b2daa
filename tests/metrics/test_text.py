import math

import numpy as np
import pytest

from burnjax import metrics
from tests.metrics.helpers import figures, named, trace


def ids(*texts):
    """A dot is the padding."""
    return np.array([[*text.encode().replace(b".", b"\0")] for text in texts], np.uint8)


def test_edit_distances_and_common_subsequences():
    predictions = ids("kitten..", "..fl.aw.", "........", "abcdefgh")
    targets = ids("sitting", "lawn...", "....abc", ".......")
    chosen = [metrics.CharErrorRate(0), metrics.WordErrorRate(), metrics.RougeLScore(0)]
    found = figures(chosen, predictions, targets, batch=6)
    assert found["cer"] == (3 + 2 + 3 + 8) / (7 + 4 + 3)
    assert found["wer"] == (4 + 6 + 4 + 8) / 28  # Without pad_token, a dot is a word.
    assert found["rouge_l"] == pytest.approx((2 * 4 / 13 + 2 * 3 / 8 + 0 + 0) / 4)


def test_bleu_clips_its_matches_and_pools_the_rows():
    predictions, targets = ids("aa.aab.", "..xyz.."), ids("aabcd.", "xy.wzz")
    chosen = named(
        two=metrics.BleuScore(2, 0),
        four=metrics.BleuScore(4, 0),
        epsilon=metrics.BleuScore(4, 0, "add_epsilon"),
        halves=metrics.BleuScore(5, 0, "exponential"),
    )
    precisions, penalty = np.array([6 / 8, 3 / 6, 1 / 4]), math.exp(1 - 10 / 8)
    expected = {
        "two": penalty * precisions[:2].prod() ** (1 / 2),
        "four": 0,
        "epsilon": penalty * (precisions.prod() * 0.1 / 2) ** (1 / 4),
        "halves": penalty * (precisions.prod() * 0.5 / 2 * 0.25 / 1) ** (1 / 5),
    }
    assert figures(chosen, predictions, targets, batch=4) == pytest.approx(expected)


def test_bleu_of_next_to_nothing():
    bleu = metrics.BleuScore(2, smoothing="exponential")
    assert bleu.value(np.array([0, 0, 3, 2, 3])) == 0  # No token matches.
    assert bleu.value(np.array([1, 0, 1, 0, 3])) == 0  # It is too short for a bigram.
    assert math.isnan(bleu.value(np.zeros(5, int)))
    assert trace(metrics.BleuScore(), ids("a"), ids("ab")).shape == (9,)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "batch"), [(9, 7), (20, 64)])
def test_text_metrics_agree_with_torchmetrics(torchmetrics, steps, batch):
    rng = np.random.default_rng(steps)
    pair = [rng.integers(0, 5, (100, each)) for each in (steps, 14)]
    pair = [x * (np.arange(x.shape[1])[None] < rng.integers(0, 25, (100, 1))) for x in pair]
    words = [[" ".join("_abcd"[id] for id in row if id) for row in x] for x in pair]
    letters = [[text.replace(" ", "") for text in texts] for texts in words]
    text, references = torchmetrics.text, [[each] for each in words[1]]
    rouge = text.rouge_score(*words, rouge_keys="rougeL")
    expected = {
        "cer": text.char_error_rate(*letters).item(),
        "wer": text.word_error_rate(*words).item(),
        "rouge_l": rouge["rougeL_fmeasure"].item(),
        "bleu": text.bleu_score(words[0], references).item(),
        "bleu_2": text.bleu_score(words[0], references, n_gram=2).item(),
    }
    kinds = metrics.CharErrorRate, metrics.WordErrorRate, metrics.RougeLScore, metrics.BleuScore
    chosen = [*(kind(pad_token=0) for kind in kinds), metrics.BleuScore(2, 0)]
    assert min(expected.values()) > 0
    assert figures(chosen, *pair, batch) == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_smoothing_agrees_with_nltk():
    bleu = pytest.importorskip("nltk.translate.bleu_score", reason="Needs NLTK.")
    predictions, targets = np.random.default_rng(0).integers(0, 9, (2, 4, 8))
    pair, methods = (targets[:, None].tolist(), predictions.tolist()), bleu.SmoothingFunction()
    expected = {
        "add_epsilon": bleu.corpus_bleu(*pair, smoothing_function=methods.method1),
        "exponential": bleu.corpus_bleu(*pair, smoothing_function=methods.method3),
    }
    chosen = named(**{each: metrics.BleuScore(smoothing=each) for each in expected})
    assert 0 < expected["add_epsilon"] < expected["exponential"]
    assert figures(chosen, predictions, targets, batch=5) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("predictions", [np.zeros((2, 3, 5)), np.zeros((2, 3)), np.zeros(2, int)])
def test_logits_are_not_taken_for_tokens(predictions):
    with pytest.raises(ValueError, match=r"integer token ids of \[batch, steps\]\. Decode"):
        trace(metrics.WordErrorRate(), predictions, np.zeros((2, 3), int))
