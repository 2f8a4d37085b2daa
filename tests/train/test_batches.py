from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from burnjax import data, metrics, nn, train
from burnjax.train.batches.fields import Strings, fields_of
from burnjax.train.batches.prefetch import Prefetcher
from burnjax.train.distributed import DeviceMesh
from tests.helpers import assert_trees_equal, make_block, normal
from tests.train.helpers import X, learner, scalar


def test_any_mapping_of_lists_and_strings_trains_as_a_dict_of_arrays_does(tmp_path):
    def loss(model, batch):
        return train.Output((model.w.value * batch["ids"].sum(1) - batch["label"]) ** 2)

    ids, labels = [[1, 2], [0, 1], [1, 1]], [1.0, 0.0, 2.0]
    plain = learner(loss).fit(scalar(), [{"ids": np.array(ids), "label": np.array(labels)}])
    batch = UserDict(ids=ids, label=labels, text=["a", "b", None], words=[["a"], [], ["b", "c"]])
    items = [UserDict(ids=x, label=y, text="a") for x, y in zip(ids, labels, strict=True)]
    for at, loader in enumerate([[batch], data.DataLoader(items, 3)]):
        assert (
            learner(loss, directory=tmp_path / str(at)).fit(scalar(), loader).history
            == plain.history
        )


@pytest.mark.parametrize(
    "text", [["a", "b"], ("a", "b"), np.array(["a", "b"]), np.array(["a", None]), [b"a", b"b"], "a"]
)
def test_strings_stay_on_the_host(text):
    fields = fields_of([np.ones(2), {"name": text}])
    assert (fields.keys, fields.rows) == (["batch[0]"], 2)
    assert fields.structure.unflatten([1]) == [1, {"name": Strings("batch[1]['name']")}]


def graph(seed):
    rng = np.random.default_rng(seed)
    return {
        "nodes": rng.normal(size=(6, 4)),
        "edges": rng.integers(6, size=(9, 2)),
        "graph_of": np.array([0, 0, 1, 1, 1, 2]),
        "labels": rng.integers(4, size=3),
        "temperature": 2.0,
    }


def graph_loss(model, batch):
    senders, receivers = batch["edges"].T
    messages = jax.ops.segment_sum(model(batch["nodes"])[senders], receivers, 6)
    logits = jax.ops.segment_sum(messages, batch["graph_of"], 3) / batch["temperature"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return train.Output(losses, logits, batch["labels"])


@pytest.mark.parametrize("devices", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_the_arrays_of_a_graph_differ_in_size(key, devices):
    model, batch = nn.LinearConfig(4, 4).init(key), graph(0)
    trainer = learner(graph_loss, metrics=[metrics.Accuracy()], devices=devices)
    result = trainer.fit(model, [batch])
    output = graph_loss(model, batch)
    grads = jax.grad(lambda model: graph_loss(model, batch).loss.mean())(model)
    np.testing.assert_allclose(
        result.model.weight.value, model.weight.value - 0.1 * grads.weight.value, atol=1e-6
    )
    assert result.history[0]["loss"] == pytest.approx(output.loss.mean())
    accuracy = (output.predictions.argmax(1) == output.targets).mean()
    assert result.history[0]["accuracy"] == pytest.approx(accuracy)


@pytest.mark.slow
def test_batch_norm_may_see_other_rows_than_the_batch_has(key):
    def two_views(model, x):
        return train.Output(model(jnp.concatenate([x, -x])).reshape(2, len(x), -1).sum((0, 2)))

    trained = learner(two_views).fit(make_block(key), [X]).model
    assert trained.norm.running_var.value.shape == trained.norm.gamma.value.shape
    with pytest.raises(AssertionError):
        assert_trees_equal(trained.norm.running_var, make_block(key).norm.running_var)


def test_many_shapes_get_one_warning(capsys):
    batches = [(np.ones(1), np.ones(size)) for size in range(2, 50)]
    with Prefetcher(batches, DeviceMesh(), pads=False) as ready:
        assert len(list(ready.epoch())) == 48
    assert capsys.readouterr().err.count("each compiles the step anew") == 1


def uses(name):
    return lambda model, batch: train.Output(model(batch["x"])[:, 0] * jnp.asarray(batch[name]))


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"y": [[1], [2, 3]]}, {}, r"batch\['y'\] holds lists of different lengths"),
        ({"y": UserDict(z=[2**40, 1])}, {}, r"batch\['y'\]\['z'\] holds 1099511627776"),
        ({"y": object()}, {}, r"batch\['y'\] is <object"),
        ({"y": ["cat", "dog"]}, {}, r"batch\['y'\] holds strings, which stay on the host"),
        ({"y": np.ones(3)}, {"pad_batches": True}, r"batch\['y'\] of shape \(3,\).*pad_batches"),
    ],
)
def test_an_error_about_a_batch_names_its_key(key, batch, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learner(uses("y"), **options).fit(nn.LinearConfig(4, 1).init(key), [{"x": X[:2], **batch}])


def test_a_ready_loss_explains_string_labels_and_single_items(key):
    model = nn.LinearConfig(4, 2).init(key)
    with pytest.raises(TypeError, match=r"batch\[1\] holds strings"):
        learner().fit(model, [(normal(2, 4), ["cat", "dog"])])
    with pytest.raises(ValueError, match="If these are single items"):
        learner().fit(model, [(normal(4), 1)])


def test_a_ready_loss_may_be_called_with_the_steps_first():
    output = train.regression(lambda x: x.sum(0), (jnp.ones((3, 2)), jnp.ones(2)))
    assert output.loss.tolist() == [4, 4]
