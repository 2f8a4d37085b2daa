import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import data, metrics, train
from tests.helpers import assert_trees_close, assert_trees_equal, make_block, normal

X, Y = normal(11, 4), np.arange(11) % 4


class Scalar(bj.Module):
    w: bj.Param


def squared_error(model, targets):
    return train.Output((model.w.value - targets) ** 2 / 2)


def loader(batch_size=4, **options):
    return data.DataLoader(data.ArrayDataset(X, Y), batch_size, **options)


def learner(loss=train.classification, optimizer=None, **options):
    return train.Learner(loss, optimizer or optax.sgd(0.1), progress=False, **options)


def test_padding_changes_no_weight_statistic_or_metric(key):
    model = expected = make_block(key, dropout=0.0)
    losses, correct = [], 0
    for x, y in loader():

        def objective(params, model=expected, batch=(x, y)):
            output, model = bj.apply(train.classification, model.with_params(params), batch)
            return output.loss.mean(), (output, model)

        grads, (output, expected) = jax.grad(objective, has_aux=True)(expected.params())
        expected = expected.with_params(
            jax.tree.map(lambda p, g: p - 0.1 * g, expected.params(), grads)
        )
        losses += output.loss.tolist()
        correct += int((output.predictions.argmax(-1) == y).sum())

    result = learner(metrics=[metrics.Accuracy()]).fit(model, loader(), loader())
    assert_trees_close(result.model, expected)
    figures = {"loss": pytest.approx(np.mean(losses)), "accuracy": correct / 11}
    assert result.history[0] == {"step": 3, "epoch": 1, "split": "train", **figures}
    whole = train.classification(expected.valid(), (X, Y)).loss.mean()
    assert result.history[1]["loss"] == pytest.approx(float(whole), rel=1e-5)


def test_rows_count_by_their_weight():
    def weighted(model, batch):
        return squared_error(model, batch["target"])._replace(weight=batch["tokens"])

    batch = {"target": np.array([1.0, 5.0]), "tokens": np.array([3, 1])}
    result = learner(weighted).fit(Scalar(bj.Param(0.0)), [batch])
    assert result.model.w.value == pytest.approx(0.2)
    assert result.history[0]["loss"] == (3 * 0.5 + 12.5) / 4


@pytest.mark.parametrize("make_loader", [loader, lambda: list(loader())])
@pytest.mark.parametrize("device", ["cpu:0", "cpu:2"])
def test_each_step_compiles_once_and_stays_on_the_models_device(key, make_loader, device):
    trainer, model = learner(epochs=2), make_block(key).to_device(device)
    result = trainer.fit(model, make_loader(), make_loader())
    assert (trainer._train_step._cache_size(), trainer._evaluate_step._cache_size()) == (1, 1)
    assert result.model.devices() == [bj.device(device)]


def test_the_state_is_donated_and_the_users_model_is_not(key):
    trainer, model, given = learner(), make_block(key), []
    step = trainer._train_step
    trainer._train_step = lambda state, *batch: given.append(state) or step(state, *batch)
    trainer.fit(model, loader())
    assert all(leaf.is_deleted() for state in given for leaf in jax.tree.leaves(state.model))
    assert_trees_equal(model, make_block(key))


def test_each_step_draws_new_keys():
    def noisy(model, batch):
        return train.Output(model.w.value * 0 + jax.random.uniform(bj.next_key(), (1,)))

    def draws(seed):
        result = learner(noisy, epochs=3, seed=seed).fit(Scalar(bj.Param(0.0)), [np.ones(1)])
        return [entry["loss"] for entry in result.history]

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 6


def test_a_model_in_inference_mode_trains_and_comes_back_so(key):
    trained = learner().fit(make_block(key).valid(), loader()).model
    assert not trained.training
    assert trained.norm.running_mean.value.any()


def test_batches_keep_64_bits_under_x64(x64):
    result = learner(squared_error, optax.sgd(1.0)).fit(
        Scalar(bj.Param(0.0)), [np.array([1 + 1e-12])]
    )
    assert result.model.w.value == 1 + 1e-12


class TestResume:
    def test_no_update_is_lost_or_doubled(self, tmp_path):
        for epochs in (2, 4):
            trainer = learner(squared_error, directory=tmp_path, epochs=epochs)
            result = trainer.fit(Scalar(bj.Param(0.0)), [np.ones(1)] * 3, resume=True)
        assert result.model.w.value == pytest.approx(0.71757, abs=1e-5)
        lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines] == [3, 6, 9, 12]

    def test_a_run_stopped_in_mid_epoch_ends_bit_for_bit_the_same(self, key, tmp_path):
        def fit(directory, batches_allowed):
            allowance = iter(range(batches_allowed))
            batches = loader(
                2, shuffle=True, transform=lambda batch: [batch][next(allowance, 99) // 99]
            )
            options = {"directory": directory, "epochs": 3, "checkpoint_every": 4}
            trainer = learner(optimizer=optax.adamw(0.1), metrics=[metrics.Accuracy()], **options)
            return trainer.fit(make_block(key), batches, loader(), resume=True)

        whole = fit(tmp_path / "whole", 18)
        with pytest.raises(IndexError):
            fit(tmp_path / "broken", 11)
        resumed = fit(tmp_path / "broken", 10)  # Enough only if it goes on from step 8.
        assert_trees_equal(resumed.model, whole.model)
        assert resumed.history == whole.history
        assert len(list((tmp_path / "broken/checkpoints").iterdir())) == 2

    def test_a_used_directory_or_another_model_is_refused(self, key, tmp_path):
        trainer = learner(directory=tmp_path)
        trainer.fit(make_block(key), loader())
        with pytest.raises(bj.InputError, match="resume=True"):
            trainer.fit(make_block(key), loader())
        with pytest.raises(bj.InputError, match=r"float32\[4, 4\] for model/linear\.weight"):
            trainer.fit(make_block(key, width=5), loader(), resume=True)


class TestFailures:
    def test_a_loss_that_is_not_finite_stops_the_run_at_once(self, tmp_path):
        def batches():
            for step in range(1, 1000):
                yield np.array([np.nan if step == 5 else 1.0])
            pytest.fail("The run went on.")

        with pytest.raises(train.DivergenceError, match="at step 5"):
            learner(squared_error).fit(Scalar(bj.Param(0.0)), batches())
        trainer = learner(squared_error, directory=tmp_path, checkpoint_every=2)
        with pytest.raises(train.DivergenceError, match="at step 5"):
            trainer.fit(Scalar(bj.Param(0.0)), batches())
        assert max((tmp_path / "checkpoints").iterdir()).stem == "step-0000000004"

    def test_a_nan_gradient_in_the_last_step_is_caught(self):
        def root(model, batch):
            return train.Output(jnp.sqrt(model.w.value**2) * batch)

        with pytest.raises(train.DivergenceError, match="'w' holds NaN"):
            learner(root).fit(Scalar(bj.Param(0.0)), [np.ones(1)])

    @pytest.mark.parametrize(
        ("loss", "batches", "message"),
        [
            (lambda model, batch: model.w.value, [np.ones(2)], "expected a train.Output"),
            (lambda model, batch: train.Output(model.w.value), [np.ones(2)], "one value a row"),
            (squared_error, [(np.ones(2), np.ones(3))], "same number of rows"),
            (squared_error, [np.array([2**40])], "does not fit int32"),
            (squared_error, [], "no batch"),
            (squared_error, iter([np.ones(2)]), "lasts one epoch"),
        ],
    )
    def test_misuse_is_explained_and_leaves_no_thread(self, loss, batches, message):
        with pytest.raises((TypeError, ValueError), match=message):
            learner(loss, epochs=2).fit(Scalar(bj.Param(0.0)), batches)
        assert not [thread for thread in threading.enumerate() if "prefetch" in thread.name]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_only_in_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(terminal)))
    train.Learner(squared_error, optax.sgd(0.1)).fit(Scalar(bj.Param(0.0)), [np.ones(1)])
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "epoch 1/1  train loss 0.5000" in printed.err
    assert ("\x1b[" in printed.err) == terminal
