"""An index out of range in a loss, where no NaN would show it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import nn, ops, train
from burnjax.ops.base import index_checks

X, GOOD, BAD = np.ones((2, 1), np.float32), np.array([0, 2]), np.array([1, 7])
BATCHES = [(X, GOOD), (X, BAD), (X, GOOD)]


def written(at):
    return ops.select_assign(jnp.zeros(3), 0, at, jnp.ones(len(at)))


USES = {
    "select_assign": written,
    "scatter": lambda at: ops.scatter(jnp.zeros(3), 0, at, jnp.ones(2), "assign"),
    "select": lambda at: ops.select(jnp.arange(3), 0, at),
    "select, of bools": lambda at: ops.select(jnp.zeros(3, bool), 0, at),
    "gather": lambda at: ops.gather(jnp.arange(3), 0, at),
    "one_hot": lambda at: ops.one_hot(at, 3),
    "select_assign, under vmap": lambda at: jax.vmap(written)(at[:, None]),
    "select_assign, under scan": lambda at: jax.lax.map(written, at[:, None]),
    "select_assign, under lift": lambda at: bj.lift(jax.checkpoint, written, at),
}


def loss_with(use):
    def loss(model, batch):
        x, at = batch
        return train.Output(model(x)[:, 0] * (use(at) > 0).sum())

    return loss


def model():
    return nn.Linear(bj.Param([[1.0]]))


def learner(use, **options):
    return train.Learner(loss_with(use), optax.sgd(0.1), progress=False, **options)


@pytest.mark.parametrize("name", USES)
def test_a_step_reports_it_and_its_loss_is_nan(name):
    step = train.Step(loss_with(USES[name]), optax.sgd(0.1))
    take, state = jax.jit(step), step.init(model())
    good, bad = (take(state, (X, at))[1] for at in (GOOD, BAD))
    assert good.loss == (USES[name](jnp.asarray(GOOD)) > 0).sum()
    assert not good.bad_index.any()
    expected = f"{name.split(',')[0]} got the index 7, but expected 0 to 2."
    assert np.isnan(bad.loss)
    assert index_checks.describe_bad_index(bad.bad_index) == expected


def test_a_function_that_jit_has_traced_before_is_checked():
    jitted = jax.jit(written)
    jitted(GOOD)
    for _ in range(2):
        with pytest.raises(IndexError, match="batch 2 to evaluate: select_assign got the index 7"):
            learner(jitted).evaluate(model(), BATCHES)


def test_only_a_loss_with_such_an_op_under_a_transform_is_traced_twice():
    def traces(use):
        calls = []
        step = train.Step(loss_with(lambda at: calls.append(at) or use(at)), optax.sgd(0.1))
        jax.jit(step).trace(step.init(model()), (X, GOOD))
        return len(calls)

    jitted = jax.jit(written)
    assert [traces(use) for use in (jitted, abs, written, jitted)] == [2, 1, 1, 2]


def test_a_loss_without_such_an_op_checks_nothing():
    def masked(at):
        return jnp.where(at < 3, ops.select(jnp.ones(3), 0, at), 0)

    step = train.Step(loss_with(masked), optax.sgd(0.1))
    report = jax.jit(step)(step.init(model()), (X, BAD))[1]
    assert report.loss == 1
    assert report.bad_index is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "step"),
    [({}, 2), ({"accumulate": 3}, 1), ({"precision": "float16"}, 2), ({"devices": 2}, 2)],
)
def test_the_learner_raises_before_it_saves(tmp_path, options, step):
    trainer = learner(written, directory=tmp_path, checkpoint_every=1, **options)
    with pytest.raises(IndexError, match=f"step {step}: select_assign got the index 7, but exp"):
        trainer.fit(model(), BATCHES)
    assert len(list(tmp_path.glob("checkpoints/step-*"))) < step


@pytest.mark.slow
@pytest.mark.parametrize("place", ["update", "step", "mapped step"])
def test_a_step_of_ones_own_raises(place):
    def train_step(state, batch, key, update):
        def once(state, _):
            return update(state, loss_with(written if place == "update" else abs), batch)[0], None

        use = {"update": abs, "step": written}.get(place, USES["select_assign, under vmap"])
        return jax.lax.scan(once, state, length=2)[0], train.Output(use(batch[1]).sum() * 1.0)

    with pytest.raises(IndexError, match="step 2: select_assign got the index 7"):
        learner(abs, train_step=train_step).fit(model(), BATCHES)
