"""The padding of a PaddingBatcher counts nowhere."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import data, metrics, models, nn, ops, train
from burnjax._utils.padding import padding_of
from burnjax.train.batches.fields import fields_of
from tests.helpers import assert_trees_close, drawn, normal
from tests.train.helpers import learner

SIZES = {"vocab_size": 41, "d_model": 8, "n_heads": 2, "n_layers": 1, "dropout": 0.0}
# A real token and a real label of 0 count, also at the end of a row.
TOKENS, TAGS = [[3, 9, 12, 40, 2], [7, 0, 0]], [[1, 2, 1, 0, 2], [2, 1, 0]]
SERIES = [normal(5, 2), normal(3, 2, seed=1)]
TAGGED = list(zip(TOKENS, TAGS, strict=True))


def bert(head):
    return models.BertConfig(head=head, d_output=3, d_ff=8, **SIZES)


def own_loss(model, batch):
    logits = model(batch[0])
    losses = ops.cross_entropy(logits, batch[1], reduction="none")
    return train.Output(losses.sum(1), logits, batch[1])


def transcribed(model, batch):
    logits = model(batch[0])
    return train.Output(0 * logits.sum((1, 2)), logits.argmax(-1), batch[1])


CLASSES = [metrics.Accuracy(), metrics.Auroc(3), metrics.ConfusionMatrix(3), metrics.Dice()]
LABELLED = list(zip(TOKENS, [1, 2], strict=True))
CASES = {
    "text": (models.GptConfig(max_length=16, **SIZES), train.language_modelling, TOKENS, []),
    "tags": (bert("token_classification"), train.classification, TAGGED, CLASSES),
    "class": (bert("sequence_classification"), train.classification, LABELLED, []),
    "no pad token": (
        models.TransformerClassifierConfig(max_length=16, d_output=3, pad_token=None, **SIZES),
        train.classification,
        LABELLED,
        [],
    ),
    "lstm": (
        models.LstmNetConfig((5, 2), 1, d_hidden=4),
        train.regression,
        list(zip(SERIES, [1.0, 2.0], strict=True)),
        [],
    ),
    "series": (
        nn.LinearConfig(2, 2),
        train.regression,
        [(x, x[::-1]) for x in SERIES],
        [metrics.Mae(), metrics.R2(2)],
    ),
    "own loss": (nn.EmbeddingConfig(41, 3), own_loss, TAGGED, CLASSES),
    "transcript": (nn.EmbeddingConfig(41, 3), transcribed, TAGGED, [metrics.CharErrorRate()]),
}
SLOW = [
    pytest.param(x, marks=pytest.mark.slow)
    for x in ("tags", "text", "class", "no pad token", "lstm")
]


def by_hand(loss, model, items, chosen):
    """The figures of each item alone, unpadded, weighted by its targets."""

    def weighted(model, batch):
        output = loss(model, batch)
        if loss in (train.classification, train.regression):
            return output._replace(weight=np.array([batch[1].size]))
        return output

    return learner(weighted, metrics=chosen).evaluate(model, data.DataLoader(items, 1))


@pytest.mark.parametrize("name", ["series", "own loss", "transcript", *SLOW])
def test_the_figures_are_those_of_the_unpadded_rows(name):
    config, loss, items, chosen = CASES[name]
    model = drawn(lambda: config.init(jax.random.key(0)))
    loader = data.DataLoader(items, 2, batcher=data.PaddingBatcher())
    found, expected = (
        learner(loss, metrics=chosen).evaluate(model, loader),
        by_hand(loss, model, items, chosen),
    )
    assert found.pop("confusion_matrix", None) == expected.pop("confusion_matrix", None)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("pad_value", [0, -1])
def test_training_is_as_on_the_unpadded_rows(pad_value):
    model, rows = drawn(lambda: CASES["text"][0].init(jax.random.key(0))), TOKENS[:1] * 3
    loader = data.DataLoader(rows, 3, batcher=data.PaddingBatcher(pad_value))
    step = train.Step(train.language_modelling, optax.sgd(0.1))
    expected, report = jax.jit(step)(step.init(model), np.array(rows))
    (batch,) = loader
    assert_trees_close(train.language_modelling(model.valid(), batch).loss[0], report.loss)
    own = jax.jit(step)(step.init(model), step.prepare(batch))[0]
    fitted = learner(train.language_modelling, devices=2).fit(model, loader)
    for found in (own.model, fitted.model):
        assert_trees_close(found.params(), expected.model.params())


def test_a_real_label_out_of_range_is_named_and_the_padding_is_not():
    model, batcher = nn.Embedding(bj.Param(normal(41, 3))), data.PaddingBatcher(-1)
    loader = data.DataLoader([TAGGED[1], ([1], [3])], 2, batcher=batcher)
    with pytest.raises(IndexError, match="got the label 3"):
        learner(train.classification).evaluate(model, loader)


def test_the_lengths_follow_a_transform_that_keeps_the_places():
    batch = data.PaddingBatcher(max_length=4)([[5, 0], [6, 7, 8]])
    mask = np.array([[0, 0, 1, 1], [0, 0, 0, 1]], bool)
    kept = batch / 2, batch.astype("f"), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))
    assert all(np.array_equal(padding_of(x), mask) for x in kept)
    assert np.array_equal(padding_of(batch[::-1, 1:]), mask[::-1, 1:])
    others = np.asarray(batch), batch.T, np.roll(batch, 1), batch @ np.eye(4), batch[0]
    assert [padding_of(x) for x in others] == [None] * 5
    assert type(batch.sum()) is np.int64


@pytest.mark.parametrize("pad_value", [0, np.nan])
@pytest.mark.parametrize(
    "loss",
    [
        nn.HuberLossConfig(1.0).init(),
        nn.BinaryCrossEntropyLossConfig().init(),
        nn.SoftMarginLoss(),
        functools.partial(nn.GaussianNLLLoss(), var=2.0),
    ],
)
def test_a_loss_of_nn_leaves_out_the_padding_of_its_targets(loss, pad_value):
    targets = data.PaddingBatcher(pad_value)([np.ones((3, 2)), np.ones((1, 2))])
    output, is_real = jax.nn.sigmoid(normal(2, 16, 2)), ~targets.is_padding
    found = jax.value_and_grad(lambda x: loss(x, targets))(output)
    assert_trees_close(found, jax.value_and_grad(lambda x: loss(x[is_real], np.ones(8)))(output))


def padded_loader(items, batch_size=2, **options):
    return data.DataLoader(items, batch_size, batcher=data.PaddingBatcher(), **options)


@pytest.mark.parametrize("convert", [np.asarray, np.array, jnp.asarray, jnp.array, jax.device_put])
def test_the_lengths_follow_a_transform_that_converts_the_arrays(convert, caplog):
    def shifted(batch):
        tokens = convert(batch)
        return tokens, tokens[:, :-1], tokens[:, 1:]

    (batch,) = padded_loader(TOKENS, transform=shifted, workers=2)
    assert [(~padding_of(x)).sum(1).tolist() for x in batch] == [[5, 3], [5, 3], [4, 2]]
    assert isinstance(batch[0], jax.Array) == (convert not in (np.asarray, np.array))
    assert len(fields_of(fields_of(batch).batch).arrays) == 6
    assert not caplog.records


def test_a_loss_warns_of_a_batch_that_was_converted_outside_the_loader(caplog):
    model, loader = nn.Embedding(bj.Param(normal(41, 3))), padded_loader(TAGGED)
    (batch,) = (jax.tree.map(jnp.array, each) for each in loader)
    train.classification(model, jax.tree.map(lambda x: x[:, :3], batch))
    assert not caplog.records
    train.classification(model, batch)
    assert "int32[2, 16] that seems to come from a PaddingBatcher" in caplog.text


def test_a_transform_that_drops_the_lengths_warns_once(caplog):
    list(padded_loader(TOKENS, 1, transform=lambda x: np.asarray(x).sum(1)))
    list(padded_loader(TOKENS, 1, transform=lambda x: (x, np.ones(x.shape))))
    assert not caplog.records
    rolled = list(padded_loader(TOKENS, 1, transform=lambda x: np.roll(x, 1, 1)))
    assert [padding_of(x) for x in rolled] == [None, None]
    assert caplog.text.count("transform dropped the lengths") == 1


@pytest.mark.parametrize("name", ["series", "text"])
def test_a_jitted_step_warns_unless_it_gets_the_lengths(name, caplog):
    config, loss, items, _ = CASES[name]
    step, batch = train.Step(loss, optax.sgd(0.1)), data.PaddingBatcher()(items)
    state = jax.eval_shape(lambda: step.init(config.init(jax.random.key(0))))
    jax.jit(step).trace(state, step.prepare(batch))
    assert not caplog.records
    jax.jit(step).trace(state, batch)
    assert caplog.text.count("step.prepare(batch)") == 1


@pytest.mark.slow
def test_the_padding_counts_nowhere_with_accumulation_devices_and_a_short_batch():
    model, items = nn.Embedding(bj.Param(normal(41, 3))), [*TAGGED, *TAGGED, ([5], [1])]
    tokens, tags = (np.concatenate(x) for x in zip(*items, strict=True))
    expected = learner(metrics=CLASSES[:2]).fit(model, [(tokens, tags)], [(tokens, tags)])
    loader = padded_loader(items, 3, workers=2, transform=jax.device_put)
    options = {"devices": 2, "accumulate": 2, "pad_batches": True}
    found = learner(metrics=CLASSES[:2], **options).fit(model, loader, loader)
    assert_trees_close(found.model, expected.model)
    assert found.history == [pytest.approx(x, abs=1e-6) for x in expected.history]


def test_a_checkpoints_checksum_does_not_see_the_lengths():
    fields = fields_of(data.PaddingBatcher()(TAGGED))
    assert (len(fields.arrays), [x.dtype for x in fields.values]) == (4, [np.int32] * 2)
