import random
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import metrics, nn, train
from tests.train.helpers import (
    ONES,
    AtStep,
    Scalar,
    crash,
    learner,
    lines_of,
    loader,
    saved_steps,
    scalar,
    squared_error,
)


class Pair(bj.Module):
    leader: Scalar
    follower: Scalar


def lead(pair, targets):
    return squared_error(pair.leader, targets + 0 * pair.follower.w.value)


def follow(pair, batch):
    return train.Output((pair.follower.w.value - pair.leader.w.value) ** 2 / 2)


def alternate(state, batch, key, update):
    state, leads = jax.lax.scan(lambda s, _: update(s, lead, batch, "leader"), state, length=2)
    state, output = update(state, follow, batch, "follower")
    return state, output._replace(extras={"leader": leads.loss.mean()})


def pair_learner(step=alternate, rates=(0.5, 0.1), **options):
    optimizers = dict(zip(("leader", "follower"), map(optax.sgd, rates), strict=True))
    return learner(follow, optimizers, train_step=step, **options)


def test_each_optimizer_moves_only_its_own_model():
    result = pair_learner().fit(Pair(scalar(), scalar()), ONES[:1], ONES[:1])
    assert result.model.params() == {"leader.w": 0.75, "follower.w": pytest.approx(0.075)}
    assert result.history[0] == {
        "step": 1,
        "epoch": 1,
        "split": "train",
        "loss": 0.75**2 / 2,
        "leader": (1 + 0.25) / 4,
        "gradient_norm": 0.75,
    }
    assert result.history[1]["loss"] == pytest.approx(0.675**2 / 2)
    assert list(result.state.optimizer_state) == ["follower", "leader"]


def test_an_update_may_be_conditional_and_may_accumulate():
    def step(state, batch, key, update):
        state, output = update(state, lead, batch, "leader")
        follows = lambda state: update(state, follow, batch, "follower")[0]  # noqa: E731
        return jax.lax.cond(state.step == 1, follows, lambda state: state, state), output

    optimizers = {"leader": optax.MultiSteps(optax.sgd(0.5), 2), "follower": optax.sgd(0.5)}
    model = learner(lead, optimizers, train_step=step).fit(Pair(scalar(), scalar()), ONES).model
    assert model.params() == {"leader.w": 0.5, "follower.w": 0.25}


def test_each_update_and_the_step_draw_their_own_keys():
    def noisy(model, batch):
        return train.Output(model.w.value * 0, extras={"drawn": jax.random.uniform(bj.next_key())})

    def step(state, batch, key, update):
        state, outputs = jax.lax.scan(lambda s, _: update(s, noisy, batch), state, length=2)
        drawn = dict(zip("abc", [*outputs.extras["drawn"], jax.random.uniform(key)], strict=True))
        return state, train.Output(outputs.loss.sum(), extras=drawn)

    history = learner(noisy, train_step=step, log_every=1).fit(scalar(), range(2)).history
    assert len({entry[name] for entry in history[:2] for name in "abc"}) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"ema_decay": 0.9},
        pytest.param({"devices": 2, "sharding": "fsdp"}, marks=pytest.mark.slow),
        pytest.param({"precision": "float16"}, marks=pytest.mark.slow),
    ],
)
def test_one_update_a_step_is_the_usual_training(key, options):
    loss = train.classification
    model = nn.Sequential(nn.LinearConfig(4, 4).init(key), nn.BatchNormConfig(4).init())

    def fit(**step):
        trainer = learner(
            loss, optax.sgd(0.1, 0.9), metrics=[metrics.Accuracy()], **options, **step
        )
        return trainer.fit(model, loader(drop_last=True))

    usual, own = fit(), fit(train_step=lambda state, batch, _, update: update(state, loss, batch))
    for got, wanted in zip(*map(jax.tree.leaves, (own.model, usual.model)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-7)
    assert own.history[0].pop("split") == usual.history[0].pop("split")
    assert own.history[0] == pytest.approx(usual.history[0], rel=1e-5)


def test_float16_skips_an_update_that_overflows():
    def steep(model, x):
        return train.Output((model.w.value * x.astype(model.w.value.dtype)).astype(jnp.float32))

    def step(state, batch, key, update):
        return update(state, steep, batch)

    trainer = learner(steep, train_step=step, precision="float16")
    result = trainer.fit(scalar(1.0), [np.array([8.0]), np.array([1.0])])
    assert (result.model.w.value, result.state.loss_scale.skipped_steps) == (pytest.approx(0.9), 1)
    assert result.history[0]["loss"] == 1


def test_frozen_weights_that_the_step_sets_are_saved_and_restored(tmp_path):
    def step(state, batch, key, update):
        state, output = update(state, lead, batch)
        model = state.model
        return state.replace(model=model.replace(follower=model.leader.fork().no_grad())), output

    breaker = AtStep(5, crash)
    trainer = learner(
        lead, train_step=step, directory=tmp_path, epochs=2, restore_best=True, callbacks=[breaker]
    )

    def fit():
        return trainer.fit(Pair(scalar(), scalar().no_grad()), ONES, [np.zeros(1)], resume=True)

    with pytest.raises(RuntimeError, match="crash"):
        fit()
    breaker.step = 0
    best = fit().model
    assert best.follower.w.value == best.leader.w.value == pytest.approx(0.271)


def test_a_resume_notices_swapped_optimizers(tmp_path):
    pair_learner(directory=tmp_path).fit(Pair(scalar(), scalar()), ONES)
    swapped = pair_learner(rates=(0.1, 0.5), directory=tmp_path, epochs=2)
    with pytest.raises(bj.InputError, match="another learning rate"):
        swapped.fit(Pair(scalar(), scalar()), ONES, resume=True)


def test_a_callback_keeps_the_averaged_model():
    kept = []
    keeper = AtStep(2, lambda progress: kept.append(progress.averaged_model()))
    learner(squared_error, ema_decay=0.5, callbacks=[keeper]).fit(scalar(), ONES)
    assert (kept[0].w.value, kept[0].training) == (pytest.approx((0.1 + 2 * 0.19) / 3), False)


def test_divergence_names_the_parameter():
    def step(state, batch, key, update):
        root = lambda pair, _: train.Output(jnp.sqrt(pair.follower.w.value))  # noqa: E731
        return update(update(state, lead, batch, "leader")[0], root, batch, "follower")

    with pytest.raises(train.DivergenceError, match=r"gradient of 'follower\.w'.* step 1"):
        pair_learner(step).fit(Pair(scalar(), scalar()), ONES)


def changing(change):
    def step(state, batch, key, update):
        return state.replace(model=change(state.model)), train.Output(batch)

    return step


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": None}, "needs a Learner with a train_step"),
        ({"accumulate": 2}, "optax.MultiSteps"),
        ({"step": lambda s, b, k, update: update(s, lead, b, "leeder")}, "Did you mean 'leader'"),
        ({"step": lambda s, b, k, update: update(s, lead, b)}, "optimizer=None"),
        ({"step": lambda s, b, k, update: update(s.model, lead, b)}, "got a Pair first"),
        ({"step": lambda s, b, k, update: s}, "expected the state that it got"),
        ({"step": changing(lambda m: m.map(lambda _, x: x[None]))}, r"leader\.w.*to float32\[1\]"),
        ({"step": changing(lambda m: m.valid())}, "the mode of the model"),
    ],
)
def test_misuse_is_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pair_learner(**options).fit(Pair(scalar(), scalar()), ONES)


def test_an_optimizer_needs_a_submodule():
    with pytest.raises(bj.InputError, match="'leader' has nothing to train"):
        pair_learner().fit(scalar(), ONES)


GAN = """
import sys
from examples import wgan
wgan.main(400, directory=sys.argv[1], checkpoint_every=3, log_every=7, ema_decay=0.9)
"""
STREAM = """
import itertools, sys
import jax, numpy as np, optax
from burnjax import data, nn, train

def rows():
    rng = np.random.default_rng(0)
    return ((x := rng.normal(size=4), int(x[0] > x[1])) for _ in itertools.count())

model = nn.Sequential(nn.Dropout(0.1), nn.LinearConfig(4, 2).init(jax.random.key(0)))
options = dict(directory=sys.argv[1], max_steps=400, checkpoint_every=3, log_every=7, accumulate=2)
learner = train.Learner(train.classification, optax.adam(0.01), **options)
learner.fit(model, data.DataLoader(rows(), 8, shuffle_buffer=100), resume=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", [GAN, STREAM], ids=["gan", "stream"])
@pytest.mark.release
def test_a_run_killed_at_random_ends_with_the_bits_of_an_unbroken_one(tmp_path, script):
    def start(name):
        return subprocess.Popen([sys.executable, "-c", script, tmp_path / name])

    assert start("whole").wait() == 0
    rng = random.Random(0)
    for step in sorted(rng.sample(range(10, 300), 3)):
        process = start("killed")
        while max(saved_steps(tmp_path / "killed"), default=0) < step and process.poll() is None:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        assert process.wait() == -9
    assert start("killed").wait() == 0
    whole, killed = (max(tmp_path.glob(f"{x}/checkpoints/step-*")) for x in ("whole", "killed"))
    assert (whole.name, whole.read_bytes()) == (killed.name, killed.read_bytes())
    assert lines_of(tmp_path / "whole") == lines_of(tmp_path / "killed")
