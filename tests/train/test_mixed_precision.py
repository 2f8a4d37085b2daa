"""What stays in float32, master weights, and the steps that loss scaling skips."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import metrics, models, nn, train
from burnjax.train.checkpoint.format import Checkpoint
from burnjax.train.distributed import DeviceMesh
from tests.helpers import assert_trees_equal, normal
from tests.train.helpers import ONES, Scalar, learner, scalar


def sloped(model, slope):
    return train.Output(model.w.value.astype("float32") * slope)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_updates_of_16_bit_weights_add_up(dtype):
    model = Scalar(bj.Param(jnp.ones((), dtype)))
    trained = learner(sloped, optax.adam(1e-3)).fit(model, [np.ones(1)] * 200).model
    assert trained.w.value.dtype == dtype
    assert trained.w.value == jnp.array(0.8, dtype)


def test_a_weight_that_a_loop_sets_outranks_its_master():
    step = train.Step(sloped, optax.sgd(0.25))
    state = step.init(Scalar(bj.Param(jnp.ones((), "bfloat16"))))
    state = state.replace(model=state.model.with_params({"w": jnp.array(5, "bfloat16")}))
    assert jax.jit(step)(state, jnp.ones(1))[0].model.w.value == 4.75


def test_a_checkpoint_without_master_weights_resumes(tmp_path):
    def fit(epochs):
        trainer = learner(sloped, optax.sgd(0.25, 0.5), directory=tmp_path, epochs=epochs)
        return trainer.fit(Scalar(bj.Param(jnp.ones((), "bfloat16"))), ONES[:1], resume=True)

    fit(1)
    (path,) = tmp_path.glob("checkpoints/*")
    new = Checkpoint.read(path, None)
    del new.arrays["master_weights/w"]
    narrow = {name: x.astype("bfloat16") for name, x in new.arrays.items() if "optimizer" in name}
    Checkpoint(new.arrays | narrow, new.position).write(path, DeviceMesh())
    assert fit(2).model.w.value == 1 - 0.25 - 0.375


def overflowing():
    layers = [nn.Linear(bj.Param([[300.0]])), nn.BatchNormConfig(1).init()]
    batches = [(np.float32([[x], [1], [2]]), np.float32([0, 1, -1]) / 64) for x in (3, 400, 4)]

    def loss(model, batch):
        return train.Output(model(batch[0])[:, 0] * batch[1])

    return nn.Sequential(layers), loss, batches


@pytest.mark.parametrize("place", [None, 0, 1], ids=["alone", "first", "second"])
def test_a_skipped_step_leaves_no_trace(place):
    model, loss, (first, bad, last) = overflowing()
    step = train.Step(loss, optax.adam(0.1), precision="float16", ema_decay=0.5)
    take, accumulate = jax.jit(step), jax.jit(step.accumulate)
    before = state = take(step.init(model), first)[0]
    if place is not None:
        state = accumulate(state, first if place else bad)
    skipped, report = take(state, first if place == 0 else bad)
    assert (report.weight, skipped.loss_scale.skipped_steps) == (0, 1)

    def traces(state):
        state = take(state, last)[0]
        return state.model, state.optimizer_state, state.average, state.totals

    assert_trees_equal(traces(skipped), traces(before))


def test_the_learner_goes_on_past_an_overflow_and_says_so(capsys):
    model, loss, batches = overflowing()
    trainer = learner(loss, precision="float16", log_every=3)
    result = trainer.fit(model, batches)
    assert "Skipped step 2" in capsys.readouterr().err
    assert_trees_equal(result.model, trainer.fit(model, batches[::2]).model)
    assert result.history[0]["loss"] == pytest.approx(result.history[1]["loss"])
    with pytest.raises(train.DivergenceError, match="at step 16"):
        trainer.fit(model, batches[1:2] * 20)


def test_a_gradient_whose_square_overflows_is_no_divergence():
    steep = learner(sloped, optax.sgd(1e-19)).fit(scalar(), [np.array([5e19])])
    assert (steep.history[0]["gradient_norm"], steep.model.w.value) == pytest.approx((5e19, -5))


YEARS = np.float32([[2013], [2014], [2017], [2019]])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (nn.BatchNormConfig(1), (4, 1)),
        (nn.LayerNormConfig(4), (1, 4)),
        (nn.GroupNormConfig(1, 4), (1, 4, 1)),
        (nn.InstanceNormConfig(1), (1, 1, 4)),
    ],
    ids=["batch", "layer", "group", "instance"],
)
def test_a_norms_input_is_not_rounded(config, shape, precision):
    expected = np.float32([-1.153, -0.734, 0.524, 1.363]).reshape(shape)
    step = train.Step(train.regression, optax.sgd(0.1), precision=precision)
    _, report = jax.jit(step)(step.init(config.init()), (YEARS.reshape(shape), expected))
    assert report.loss < 1e-6


def test_a_model_learns_from_a_column_of_years(key):
    model = nn.Sequential(nn.BatchNormConfig(1).init(), nn.LinearConfig(1, 2).init(key))
    trainer = learner(precision="bfloat16", metrics=[metrics.Accuracy()], epochs=4)
    history = trainer.fit(model, [(YEARS, np.array([0, 0, 1, 1]))] * 20).history
    assert history[-1]["accuracy"] == 1


def test_a_loss_of_16_bit_outputs_is_in_float32():
    def loss(model, x):
        return train.Output(nn.MseLoss()(model(x), 0 * x, reduction="none")[:, 0])

    step = train.Step(loss, optax.sgd(0.1), precision="bfloat16")
    state = step.init(nn.Linear(bj.Param([[1.0]])))
    assert jax.jit(step)(state, np.float32([[255]]))[1].loss == 255**2


IMAGE, TOKENS = {"input_shape": (3, 16, 16), "d_output": 4}, {"d_model": 16, "max_length": 8}
READY_MODELS = {
    "mlp": models.MlpConfig(**IMAGE),
    "convnet": models.ConvNetConfig(**IMAGE),
    "resnet": models.ResNetConfig(**IMAGE, width=8),
    "mobilenet": models.MobileNetConfig(**IMAGE, width_multiplier=0.25),
    "lstm": models.LstmNetConfig(**IMAGE, d_hidden=16),
    "transformer": models.TransformerClassifierConfig(1000, 4, **TOKENS),
    "gpt": models.GptConfig(vocab_size=1000, n_heads=2, n_layers=2, **TOKENS),
}


def with_large_offsets(name, seed):
    """A ready model, its loss and its batches, whose values lie far from 0 for their spread."""
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    model, labels = jax.jit(READY_MODELS[name].init)(key), rng.integers(0, 4, (4, 32))
    if name in ("transformer", "gpt"):  # Their first floats are the embeddings.
        id, tokens = "embedding.position.weight", rng.integers(1, 1000, (4, 32, 8))
        model = model.with_params({id: model.params()[id] + rng.uniform(10, 30)})
        if name == "gpt":
            return model, train.language_modelling, list(tokens)
        return model, train.classification, list(zip(tokens, labels, strict=True))
    # No product in 16 bits could see such inputs change, in any framework, so a norm goes first.
    offsets = rng.uniform(1000, 3000, (1, 1, 3, 1, 1)) * rng.choice([-1, 1])
    x = normal(4, 32, 3, 16, 16, seed=seed) + labels[..., None, None, None] + offsets
    model = nn.Sequential(nn.BatchNormConfig(3).init(), model)
    return model, train.classification, list(zip(np.float32(x), labels, strict=True))


def rounded(model, dtype):
    """Round the weights that 16-bit products read. Positions are only added, in float32."""
    weights = {id: np.asarray(x) for id, x in model.params().items() if "position" not in id}
    return model.with_params({id: np.float32(x.astype(dtype)) for id, x in weights.items()})


def update(before, after):
    pairs = zip(after.params().values(), before.params().values(), strict=True)
    return np.concatenate([np.subtract(new, old).ravel() for new, old in pairs])


@pytest.mark.slow
@pytest.mark.usefixtures("in_jnp")  # As 16 bits are, so that the steps differ in precision alone.
@pytest.mark.parametrize("name", READY_MODELS)
@pytest.mark.release
def test_a_ready_model_stays_close_to_float32_on_inputs_with_large_offsets(name):
    """Close means about as close as a float32 step from rounded weights comes.

    No one tolerance serves: the gradient of a small, deep net with BatchNorm is chaotic in any
    dtype. For the same reason, each step starts from float32's weights.
    """
    steps = {}

    def take(precision, model, loss, batch):
        if precision not in steps:
            step = train.Step(loss, optax.sgd(0.01), precision=precision)
            steps[precision] = jax.jit(step.init), jax.jit(step)
        init, step = steps[precision]
        state = init(model)
        new, report = step(state, batch)
        while not report.weight:  # Skipped. Again with the same dropout, at the lower loss scale.
            new, report = step(state.replace(loss_scale=new.loss_scale), batch)
        return new.model, report.loss

    distances = {"bfloat16": [], "float16": []}
    for seed in range(2):
        model, loss, batches = with_large_offsets(name, seed)
        for batch in batches:
            trained, expected = take("float32", model, loss, batch)
            for dtype, seen in distances.items():
                mixed, found = take(dtype, model, loss, batch)
                assert found == pytest.approx(expected, rel=4 * float(jnp.finfo(dtype).eps))
                nearby = rounded(model, dtype)
                updates = [
                    update(model, mixed),
                    update(nearby, take("float32", nearby, loss, batch)[0]),
                ]
                seen.append(np.linalg.norm(updates - update(model, trained), axis=1))
            model = trained
    for dtype, seen in distances.items():
        of_precision, of_rounding = np.mean(seen, 0)
        assert of_precision < 4 * of_rounding, dtype
