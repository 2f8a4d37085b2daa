"""A mixture of experts, against every expert run on every token."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import burnjax as bj
from burnjax import metrics, models, nn, train
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, drawn, normal
from tests.train.helpers import learner

X = normal(4, 5, 32)


def mixture(**options):
    config = nn.MixtureOfExpertsConfig(32, 16, n_experts=6, **options)
    return drawn(lambda: config.init(jax.random.key(0)), scale=0.2)


def dense(layer, x):
    gate, up, down = (getattr(layer.experts, x).weight.value for x in ("gate", "up", "down"))
    scores = jax.nn.softmax(x @ layer.router.weight.value.T)
    ranks = jnp.argsort(jnp.argsort(-scores))
    scores = jnp.where(ranks < layer.router.top_k, scores, 0)
    scores /= scores.sum(-1, keepdims=True) if layer.router.normalize else 1
    gate, up = (jnp.einsum("...d,efd->...ef", x, weight) for weight in (gate, up))
    return jnp.einsum("...e,...ef,edf->...d", scores, jax.nn.silu(gate) * up, down)


def with_gradients(function, layer, x):
    y, backward = jax.vjp(lambda own, x: function(layer.with_params(own), x), layer.params(), x)
    return y, backward(normal(*y.shape, seed=1))


def adapted(layer):
    layer = nn.apply_lora(layer, 2, key=jax.random.key(0), alpha=3)
    return layer.with_params({id: normal(*x.shape) / 5 for id, x in layer.params().items()})


def crowded(layer):
    """All tokens tie, and so choose the same experts."""
    return layer.with_params(layer.params() | {"router.weight": np.zeros((6, 32), np.float32)})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("options", "change", "x"),
    [
        ({}, lambda layer: layer, X),
        slow({"top_k": 3, "normalize": False}, crowded, X),
        slow({"top_k": 1, "normalize": False}, adapted, X),
        ({}, lambda layer: adapted(nn.quantize(layer, 4)), X),
        slow({}, lambda layer: nn.quantize(layer, 8, block=5), X[0, 0]),
    ],
    ids=["plain", "crowded", "lora", "qlora", "decoding"],
)
def test_outputs_and_gradients_are_those_of_the_chosen_experts(options, change, x):
    def both(layer, x):
        return [with_gradients(f, layer, x) for f in (nn.MixtureOfExperts.__call__, dense)]

    assert_trees_close(*compiled(both)(change(mixture(**options)), x))


def test_each_expert_has_its_own_adapter_and_scales_and_the_router_has_neither():
    layer = jax.eval_shape(lambda: adapted(nn.quantize(mixture(), 4)))
    assert layer.router.weight.array.shape == (6, 32)
    assert layer.experts.up.weight.base.scale.array.shape == (6, 16, 1)
    shapes = {id: x.shape for id, x in layer.params().items()}
    assert (len(shapes), shapes["experts.down.weight.lora_a"]) == (6, (6, 16, 2))


def test_neither_lora_nor_quantization_forms_the_whole_weight():
    program = jax.jit(lambda layer, x: layer(x)).lower(adapted(nn.quantize(mixture())), X[0, 0])
    assert "6x16x1x32xi8" in program.as_text()
    assert "6x16x32xf32" not in program.as_text()


def test_jitter_acts_only_in_training(key):
    layer = mixture(jitter=0.2)
    run = compiled(lambda layer: [layer.apply(X, key=key)[0], layer.valid()(X), dense(layer, X)])
    trained, valid, expected = run(layer)
    assert_trees_close(valid, expected)
    assert 0.01 < abs(trained - expected).mean() / abs(expected).mean() < 0.5


def test_the_load_balancing_loss_pools_the_layers_and_leaves_out_padding():
    def routing(*rows):
        return nn.Routing(np.float32(rows), np.argmax(rows, 1)[:, None], None)

    layers = [routing([0.8, 0.2], [0.6, 0.4], [np.nan, 1]), routing([0.3, 0.7], [0.7, 0.3], [0, 1])]
    loss = nn.load_balancing_loss(layers, np.array([False, False, True]))
    assert loss == pytest.approx(2 * (0.75 * 0.6 + 0.25 * 0.4))
    with pytest.raises(ValueError, match=r"mask_pad of shape \(2,\).*\(3,\)"):
        nn.load_balancing_loss(layers, np.array([False, True]))


def test_the_auxiliary_loss_leaves_a_lifted_transform_and_skips_filler_rows():
    layer, rows = mixture(load_balancing=0.5), np.array([True, True, False, True])

    def lifted(layer):
        flat, mask_pad = X.reshape(20, 32), np.zeros((4, 5), bool)
        return nn.auxiliary_loss(lambda: bj.lift(jax.checkpoint, layer, flat), mask_pad)[1]

    found = compiled(lambda layer: bj.apply(lifted, layer, rows=rows)[0])(layer)
    expected = compiled(lambda layer: nn.load_balancing_loss([layer.router(X[rows])]))(layer)
    assert_trees_close(found, 0.5 * expected)
    assert (
        jax.eval_shape(lambda: nn.auxiliary_loss(lambda: mixture(load_balancing=0)(X))[1]) is None
    )
    with pytest.raises(RuntimeError, match="load-balancing loss cannot leave"):
        jax.eval_shape(lambda: nn.auxiliary_loss(lambda: jax.checkpoint(layer)(X)))


def test_wrong_sizes_are_named():
    with pytest.raises(bj.InputError, match="top_k is 9, but there are 8 experts"):
        nn.MixtureOfExpertsConfig(4, 4, top_k=9)
    with pytest.raises(ValueError, match=r"shape \(4, 5, 3\), but expected \(..., 32\)"):
        mixture()(X[..., :3])


@pytest.mark.slow
def test_on_a_mesh_each_device_sorts_only_its_own_tokens():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    layer = jax.device_put(mixture(), NamedSharding(mesh, PartitionSpec()))
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
    program = jax.jit(lambda *x: with_gradients(nn.MixtureOfExperts.__call__, *x)).lower(layer, x)
    program = program.compile()
    assert "all-gather" not in program.as_text()
    assert_trees_close(program(layer, x), compiled(lambda: with_gradients(dense, mixture(), X))())


SIZES = {"d_model": 8, "d_ff": 8, "n_heads": 2, "n_layers": 2, "n_experts": 4}
TOKENS = np.random.default_rng(0).integers(0, 13, (3, 9), np.int32)


def one_step(**options):
    config = models.MixtralConfig(13, load_balancing=0.5, **SIZES)
    model, scores = drawn(lambda: config.init(jax.random.key(0))), [metrics.Perplexity()]
    result = learner(train.language_modelling, optax.sgd(1.0), metrics=scores, **options).fit(
        model, [TOKENS]
    )
    return jax.device_get(result.model.params()), result.history[-1]


@pytest.mark.slow
def test_a_learner_trains_on_the_auxiliary_loss_and_keeps_it_out_of_the_perplexity():
    """On two devices, the batch is filled up with a row, which must not count."""
    params, scores = one_step()
    assert scores["auxiliary_loss"] > 1
    own = scores["loss"] - scores["auxiliary_loss"]
    assert scores["perplexity"] == pytest.approx(np.exp(own), 1e-5)
    sharded, same = one_step(devices=2, sharding="fsdp", activation_checkpointing=True)
    assert same["auxiliary_loss"] == pytest.approx(scores["auxiliary_loss"], 1e-5)
    assert_trees_close(sharded, params)


@pytest.mark.slow
@pytest.mark.release
def test_mixed_precision_keeps_the_loss():
    (_, exact), (_, mixed) = one_step(), one_step(precision="bfloat16")
    assert mixed["loss"] == pytest.approx(exact["loss"], 0.02)
    assert mixed["loss"] != exact["loss"]


@pytest.mark.slow
def test_on_a_mesh_each_device_draws_its_own_dropout_for_the_adapters(key):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    layer = nn.apply_lora(mixture(), 2, key=key, dropout=0.5)
    layer = layer.with_params({id: normal(*x.shape) for id, x in layer.params().items()})
    x = jax.device_put(np.stack([X[0], X[0]]), NamedSharding(mesh, PartitionSpec("data")))
    run = jax.jit(lambda layer, x: [layer.apply(x, key=key)[0], layer.valid()(x)])
    trained, valid = map(np.asarray, run(layer, x))
    assert np.array_equal(*valid)
    assert not np.allclose(*trained, atol=0.1)
