import logging
import re
import threading

import jax
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import metrics, models, nn, train
from tests.helpers import assert_trees_close, assert_trees_equal, make_block, normal
from tests.train.helpers import ONES, AtStep, X, Y, learner, loader, scalar, squared_error


@pytest.mark.parametrize("pad_batches", [True, None])
def test_padding_changes_no_weight_statistic_or_metric(key, pad_batches):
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

    result = learner(metrics=[metrics.Accuracy()], pad_batches=pad_batches).fit(
        model, loader(), loader()
    )
    assert_trees_close(result.model, expected)
    figures = {"loss": pytest.approx(np.mean(losses)), "accuracy": correct / 11}
    assert result.history[0].pop("gradient_norm") > 0
    assert result.history[0] == {"step": 3, "epoch": 1, "split": "train", **figures}
    whole = train.classification(expected.valid(), (X, Y)).loss.mean()
    assert result.history[1]["loss"] == pytest.approx(float(whole), rel=1e-5)


def test_rows_count_by_their_weight():
    def weighted(model, batch):
        return squared_error(model, batch["target"])._replace(weight=batch["tokens"])

    batch = {"target": np.array([1.0, 5.0]), "tokens": np.array([3, 1])}
    result = learner(weighted).fit(scalar(), [batch])
    assert result.model.w.value == pytest.approx(0.2)
    assert result.history[0]["loss"] == (3 * 0.5 + 12.5) / 4


@pytest.mark.parametrize("make_loader", [loader, lambda: list(loader())])
@pytest.mark.parametrize("device", ["cpu:0", "cpu:2"])
def test_each_step_compiles_once_and_stays_on_the_models_device(key, make_loader, device):
    trainer, model = learner(epochs=2, pad_batches=True), make_block(key).to_device(device)
    result = trainer.fit(model, make_loader(), make_loader())
    trainer.evaluate(result.model.valid(), make_loader())
    steps = trainer._steps_for(model)
    assert (steps.train_step.jitted._cache_size(), steps.eval_step.jitted._cache_size()) == (1, 1)
    assert result.model.devices() == [bj.device(device)]


def test_the_state_is_donated_and_the_users_model_is_not(key):
    trainer, model, given = learner(), make_block(key), []
    steps = trainer._steps_for(model)
    step = steps.train_step
    steps.train_step = lambda state, *batch: given.append(state) or step(state, *batch)
    trainer.fit(model, loader())
    assert all(leaf.is_deleted() for state in given for leaf in jax.tree.leaves(state.model))
    assert_trees_equal(model, make_block(key))


def test_each_step_draws_new_keys():
    def noisy(model, batch):
        return train.Output(model.w.value * 0 + jax.random.uniform(bj.next_key(), (1,)))

    def draws(seed):
        result = learner(noisy, epochs=3, seed=seed).fit(scalar(), [np.ones(1)])
        return [entry["loss"] for entry in result.history]

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 6


def test_evaluation_has_keys_of_its_own_that_are_the_same_each_time():
    def noisy(model, batch):
        return train.Output(model.w.value * 0 + jax.random.uniform(bj.next_key(), (1,)))

    trainer = learner(noisy, epochs=2)
    losses = [entry["loss"] for entry in trainer.fit(scalar(), ONES[:1], ONES[:1]).history]
    assert losses[1] == losses[3] == trainer.evaluate(scalar(), ONES[:1])["loss"]
    assert len({*losses, trainer.evaluate(scalar(), ONES)["loss"]}) == 4


def test_a_model_in_inference_mode_trains_and_comes_back_so(key):
    trained = learner().fit(make_block(key).valid(), loader()).model
    assert not trained.training
    assert trained.norm.running_mean.value.any()


def test_batches_keep_64_bits_under_x64(x64):
    result = learner(squared_error, optax.sgd(1.0)).fit(scalar(), [np.array([1 + 1e-12])])
    assert result.model.w.value == 1 + 1e-12


@pytest.mark.parametrize(
    ("loss", "batches", "message"),
    [
        (lambda model, batch: model.w.value, [np.ones(2)], "expected a train.Output"),
        (lambda model, batch: train.Output(model.w.value), [np.ones(2)], "one value a row"),
        (train.regression, [(np.ones(2), np.ones(3))], "same number of rows"),
        (squared_error, [np.array([2**40])], "does not fit int32"),
        (squared_error, [], "no batch"),
        (squared_error, iter([np.ones(2)]), "lasts one epoch"),
    ],
)
def test_misuse_is_explained_and_leaves_no_thread(loss, batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learner(loss, epochs=2).fit(scalar(), batches)
    assert not [thread for thread in threading.enumerate() if "prefetch" in thread.name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs is 0"),
        ({"precision": "half"}, "bfloat16"),
        ({"monitor": "los"}, "Did you mean 'loss'"),
        ({"devices": 5}, "has only 4"),
        ({"validate_every": 2}, "no validation data"),
        ({"activation_checkpointing": True}, "found no blocks"),
        ({"callbacks": [print]}, "train.Callback"),
        ({"seed": -1}, "seed=-1"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learner(squared_error, **options).fit(scalar(), ONES)


def test_accumulating_uneven_batches_is_one_large_batch():
    targets = np.arange(5.0)
    whole = learner(squared_error, epochs=2).fit(scalar(), [targets])
    parts = learner(squared_error, epochs=2, accumulate=3).fit(scalar(), [targets[:4], targets[4:]])
    assert parts.model.w.value == pytest.approx(whole.model.w.value)
    assert parts.history == [pytest.approx(entry) for entry in whole.history]


def test_frozen_weights_and_statistics_keep_every_bit(key):
    model = make_block(key).no_grad("norm.*")
    trainer = learner(optimizer=optax.adamw(0.1), epochs=2, ema_decay=0.9, precision="bfloat16")
    trained = trainer.fit(model, [(X, Y)] * 50).model
    assert_trees_equal(trained.norm, model.norm)
    assert (trained.linear.weight.value != model.linear.weight.value).all()


def test_an_optimizer_that_searches_along_a_line_gets_the_loss():
    result = learner(squared_error, optax.lbfgs()).fit(scalar(), [np.array([2.0, 4.0])] * 3)
    assert result.model.w.value == pytest.approx(3)


def test_the_moving_average_is_validated_and_returned():
    result = learner(squared_error, ema_decay=0.5).fit(scalar(), ONES, ONES)
    expected = np.average([0.1, 0.19, 0.271], weights=[1, 2, 4])
    assert result.model.w.value == pytest.approx(expected)
    assert result.history[-1]["loss"] == pytest.approx((1 - expected) ** 2 / 2)


@pytest.mark.parametrize(("restore_best", "step"), [(None, 3), (False, 5)])
def test_early_stopping_ends_with_the_best_model(restore_best, step):
    trainer = learner(
        squared_error, epochs=9, validate_every=1, patience=2, restore_best=restore_best
    )
    result = trainer.fit(scalar(), ONES, [np.array([0.28])])
    assert (result.step, result.history[-1]["step"]) == (step, 5)
    assert result.model.w.value == pytest.approx(1 - 0.9**step)


def test_steps_are_logged_with_their_rate_and_gradient_norm():
    schedule = optax.linear_schedule(0.5, 0.0, 5)
    trainer = learner(squared_error, optax.sgd(schedule), schedule=schedule, log_every=2)
    steps, epoch = trainer.fit(scalar(), ONES).history
    place = {"step": 2, "epoch": 1, "split": "steps"}
    figures = {"loss": (0.5 + 0.125) / 2, "gradient_norm": 0.75, "learning_rate": 0.4}
    assert steps == pytest.approx(place | figures)
    assert (epoch["gradient_norm"], epoch["learning_rate"]) == pytest.approx((0.6, 0.3))


def test_a_callback_sees_everything_and_can_stop_the_run():
    seen = []

    class Watcher(train.Callback):
        def on_start(self, progress):
            seen.append("start")

        def on_step(self, progress):
            seen.append((progress.epoch, progress.batch, round(float(progress.report.loss), 3)))

        def on_entry(self, progress, entry):
            seen.append(entry["split"])

        def on_end(self, progress):
            seen.append("end")

    callbacks = [Watcher(), AtStep(3, train.Progress.stop)]
    result = learner(squared_error, epochs=9, callbacks=callbacks).fit(scalar(), ONES[:2], ONES)
    first_epoch = [(1, 1, 0.5), (1, 2, 0.405), "train", "valid"]
    assert seen == ["start", *first_epoch, (2, 1, 0.328), "train", "valid", "end"]
    assert result.step == 3


def test_the_pure_step_gives_what_the_learner_does(key):
    model, batches = make_block(key), list(loader(5))[:2]
    step = train.Step(train.classification, optax.sgd(0.1), metrics=[metrics.Accuracy()])
    state, run = step.init(model, seed=3), jax.jit(step, donate_argnums=0)
    for batch in batches:
        state, _ = run(state, batch)
    result = learner(metrics=[metrics.Accuracy()], seed=3).fit(model, batches)
    assert_trees_close(state.model, result.model)
    assert {**result.history[0], **step.metrics(state)} == pytest.approx(result.history[0])
    assert run._cache_size() == 1


SMALL = {"vocab_size": 9, "d_model": 8, "n_heads": 2, "n_layers": 2, "max_length": 6}
TOKENS = np.arange(24).reshape(4, 6) % 9


@pytest.mark.parametrize(
    ("config", "loss", "batch"),
    [
        (models.ConvNetConfig((1, 8, 8), 4), train.classification, (normal(11, 1, 8, 8), Y)),
        (models.MlpConfig((4,), 1), train.regression, (X, X[:, 0])),
        (models.GptConfig(**SMALL), train.language_modelling, TOKENS),
        (
            models.TransformerClassifierConfig(**SMALL, d_output=4),
            train.classification,
            (TOKENS, Y[:4]),
        ),
        (models.LstmNetConfig((3, 4), 4), train.classification, (normal(11, 3, 4), Y)),
    ],
    ids=["convnet", "mlp", "gpt", "classifier", "lstm"],
)
def test_products_are_in_16_bits_and_the_state_in_32(key, config, loss, batch):
    step = train.Step(loss, optax.adam(0.1), precision="bfloat16", activation_checkpointing=True)
    state = jax.eval_shape(lambda: step.init(config.init(key)))
    traced = jax.jit(step).trace(state, batch)
    dtypes = [[x.dtype for x in jax.tree.leaves(each)] for each in (traced.out_info[0], state)]
    assert dtypes[0] == dtypes[1]
    assert traced.out_info[1].loss.dtype == np.float32
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*: \(tensor<\S*x(\w+)>", program)
    assert products.count("bf16") > products.count("f32")


def test_targets_keep_their_digits_in_16_bit_training(key):
    model = nn.Linear(bj.Param(np.zeros((4, 1), np.float32)))
    figures = learner(train.regression, precision="bfloat16").evaluate(model, [(X, Y * 0 + 257.0)])
    assert figures["loss"] == 257**2


def test_loss_scaling_skips_an_overflow_and_saves_a_small_gradient():
    def sloped(model, slope):
        return train.Output(model.w.value.astype("float32") * slope)

    overflowing = learner(sloped, optax.sgd(1.0), precision="float16").fit(
        scalar(), [np.array([5.0])] * 3
    )
    assert overflowing.model.w.value == -5  # Only at 2**13 does the gradient fit.
    assert overflowing.history[0]["gradient_norm"] == 5
    tiny = learner(sloped, optax.sgd(1.0), precision="float16").fit(
        scalar(), [np.array([2.0**-30])]
    )
    assert tiny.model.w.value == -(2.0**-30)


PLAIN, LEAN = (
    train.Step(train.classification, optax.sgd(0.1), activation_checkpointing=flag)
    for flag in (False, True)
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda key: nn.Sequential([make_block(key), make_block(key)]), X),
        (lambda key: nn.Sequential([make_block(key).no_grad(), make_block(key)]), X),
        (
            lambda key: (
                models.LstmNetConfig((3, 4), 4, d_hidden=3, n_layers=2).init(key).no_grad("*.bias")
            ),
            normal(11, 3, 4),
        ),
        (models.TransformerClassifierConfig(**SMALL, d_output=4).init, np.resize(TOKENS, (11, 4))),
    ],
    ids=["blocks", "frozen block", "partly frozen lstm", "transformer"],
)
def test_activation_checkpointing_changes_nothing(key, make, inputs):
    arguments = jax.jit(lambda: PLAIN.init(make(key)))(), (inputs, Y), np.arange(11) < 9
    assert_trees_close(jax.jit(LEAN)(*arguments), jax.jit(PLAIN)(*arguments))


@pytest.mark.slow
def test_activation_checkpointing_shrinks_the_compiled_program(key):
    config = models.TransformerClassifierConfig(9, 4, d_model=16, n_layers=4, max_length=32)
    state = jax.eval_shape(lambda: PLAIN.init(config.init(key)))
    batch = np.ones((64, 32), np.int32), np.zeros(64, np.int32)
    lean, plain = (
        jax.jit(step).lower(state, batch).compile().memory_analysis().temp_size_in_bytes
        for step in (LEAN, PLAIN)
    )
    assert lean < 0.6 * plain


def test_every_reader_of_a_weight_gets_the_compute_dtype():
    class Own(bj.Module):
        weight: bj.Param

        def forward(self, x):
            return jax.lax.mul(
                x, self.weight.value.reshape(-1, 4)[:1]
            )  # This refuses mixed dtypes.

    seen = {}

    def loss(model, x):
        linear, own, own_norm, norm = model
        outputs = {"call": linear(x), "forward": linear.forward(x), "matrix": linear.matrix}
        outputs |= {"own layer": own(x), "norm": norm(x), "params": linear.params()["weight"]}
        outputs |= {"own norm": own_norm(x)}
        seen.update({name: y.dtype.name for name, y in outputs.items()})
        return train.Output(outputs["call"].sum(1))

    own = Own(bj.Param(np.eye(4))), Own(bj.Param(np.ones(4)))
    layers = nn.Linear(bj.Param(np.eye(4))), *own, nn.LayerNormConfig(4).init()
    step = train.Step(loss, optax.sgd(0.1), precision="bfloat16")
    jax.eval_shape(lambda: step(step.init(nn.Sequential(layers)), X))
    in_16_bits = dict.fromkeys(["call", "forward", "matrix", "own layer"], "bfloat16")
    assert seen == in_16_bits | dict.fromkeys(["norm", "own norm", "params"], "float32")


def test_messages_go_through_logging(capsys, caplog):
    talking = learner(squared_error, progress=True)
    talking.fit(scalar(), ONES)
    assert "epoch 1/1" in capsys.readouterr().err
    with caplog.at_level(logging.WARNING, "burnjax"):
        talking.fit(scalar(), ONES)
    assert capsys.readouterr().err == ""
