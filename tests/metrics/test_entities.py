import jax
import numpy as np
import pytest

from burnjax import metrics, optim, train
from burnjax.metrics._internal import score_sequences
from tests.models.tiny import TOKENS, tiny

TAGS = ["O", "B-A", "I-A", "E-A", "S-A", "B-B", "I-B"]


def entities(tags):
    found, before = [], "O"
    for at, tag in enumerate(tags):
        if before[0] in "BI" and tag[0] in "IE" and before[2:] == tag[2:]:
            found[-1][2] = at
        elif tag != "O":
            found.append([tag[2:], at, at])
        before = tag
    return set(map(tuple, found))


def test_the_scores_count_whole_entities():
    rng = np.random.default_rng(0)
    targets = rng.integers(0, len(TAGS), (60, 9))
    predicted = np.where(rng.random(targets.shape) < 0.3, rng.permuted(targets, axis=1), targets)
    targets[rng.random(targets.shape) < 0.3] = -100
    right = found = true = 0
    for ours, theirs in zip(predicted[:50], targets, strict=False):
        x, y = (entities([TAGS[tag] for tag in row[theirs >= 0]]) for row in (ours, theirs))
        right, found, true = right + len(x & y), found + len(x), true + len(y)
    sums = jax.jit(metrics.EntityScore(TAGS).measure)(
        np.eye(7)[predicted], targets, np.arange(60) < 50
    )
    scores = [metrics.EntityScore(TAGS, x).value(sums) for x in ("precision", "recall", "f1")]
    assert scores == pytest.approx([right / found, right / true, 2 * right / (found + true)])


def test_other_tags_are_refused():
    with pytest.raises(ValueError, match="such as B-PER"):
        metrics.EntityScore(["NOUN", "VERB"])


def test_a_learners_metrics_leave_ignored_labels_out():
    model = tiny("distilbert")
    labels = np.array(jax.jit(model)(TOKENS).argmax(2))
    labels[0, :2], labels[1:, 4:] = (labels[0, :2] + 1) % 4, -100
    learner = train.Learner(
        train.classification, optim.SgdConfig().init(0.0), metrics=[metrics.Accuracy()]
    )
    batch = {"input_ids": TOKENS, "token_type_ids": 0 * TOKENS, "labels": labels}
    assert learner.evaluate(model, [batch])["accuracy"] == pytest.approx(13 / 15)


@pytest.mark.parametrize(
    ("loss", "name", "changes", "message"),
    [
        (train.classification, "llama", {}, "Use train.language_modelling"),
        (train.classification, "t5", {}, "Use train.seq2seq"),
        (train.classification, "bert", {"labels": np.ones((3, 3))}, "expected class numbers"),
        (train.classification, "bert", {"position_ids": TOKENS}, "position_ids"),
        (train.language_modelling, "t5", {}, "Use train.seq2seq"),
        (train.seq2seq, "llama", {}, "expected an encoder-decoder"),
        (train.seq2seq, "t5", {"pixel_values": TOKENS}, "expected one of"),
    ],
)
def test_a_dict_that_does_not_fit_its_loss_is_explained(loss, name, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loss(tiny(name), {"input_ids": TOKENS, "labels": TOKENS} | changes)


def test_the_word_error_rate_of_texts_is_that_of_jiwer():
    jiwer, rng = pytest.importorskip("jiwer", reason="Needs jiwer."), np.random.default_rng(0)
    said, heard = (
        [rng.choice([*"abc"], rng.integers(1, 90)).tolist() for _ in range(70)] for _ in "ab"
    )
    expected = jiwer.wer(*([" ".join(words) for words in x] for x in (said, heard)))
    assert score_sequences(metrics.WordErrorRate(0), heard, said) == pytest.approx(expected)
