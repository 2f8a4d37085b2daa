import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import burnjax as bj
from burnjax import metrics, models, nn, train
from tests.helpers import assert_trees_close, make_block, normal
from tests.train.helpers import AtStep, learner, loader


def fit(key, **options):
    """Ten steps, with dropout and BatchNorm, on batches of 7 and 4."""
    options = {"epochs": 5, "metrics": [metrics.Accuracy()], "ema_decay": 0.5, **options}
    trainer = learner(optimizer=optax.sgd(0.1, 0.9), **options)
    return trainer.fit(
        make_block(key), loader(7, shuffle=True), loader(3), resume="directory" in options
    )


@pytest.fixture(scope="module")
def on_one_device():
    return fit(jax.random.key(0))


def assert_same_run(actual, expected):
    assert_trees_close(actual.model, expected.model, 2e-6)
    assert actual.history == [pytest.approx(entry, abs=5e-6) for entry in expected.history]


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "sharding"), [(2, "data"), (2, "fsdp"), ("all", "fsdp")])
def test_several_devices_match_one(key, on_one_device, devices, sharding):
    count, shapes = 4 if devices == "all" else 2, []

    def look(progress):
        state = progress.state
        for tree in (state.model.params(), state.optimizer_state[0].trace, state.average):
            shapes.extend(shard.data.shape for shard in tree["linear.weight"].addressable_shards)

    result = fit(key, devices=devices, sharding=sharding, callbacks=[AtStep(10, look)])
    assert_same_run(result, on_one_device)
    assert shapes == [(4 // count if sharding == "fsdp" else 4, 4)] * 3 * count


def test_a_checkpoint_from_two_devices_resumes_on_one(key, on_one_device, tmp_path):
    fit(key, directory=tmp_path, epochs=2, devices=2, sharding="fsdp")
    assert_same_run(fit(key, directory=tmp_path), on_one_device)


@pytest.mark.slow
def test_a_model_that_its_user_sharded_trains_where_it_is(key, cpus, tmp_path):
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=cpus[2:])
    model = make_block(key).to_device(NamedSharding(mesh, PartitionSpec("model")))
    for epochs in (1, 2):
        trained = learner(directory=tmp_path, epochs=epochs).fit(model, loader(), resume=True).model
    assert trained.devices() == cpus[2:]
    assert_trees_close(trained, learner(epochs=2).fit(make_block(key), loader()).model)


def compiled_step(model, batch, trainer):
    steps = trainer._steps_for(model)
    state = steps._init_step.lower(model, np.uint32(0)).compile().out_info
    rows = np.ones(len(jax.tree.leaves(batch)[0]), bool)
    return steps.train_step.lower(state, *steps.mesh.put_rows((batch, rows)), len(rows)).compile()


GPT = models.GptConfig(vocab_size=1500, max_length=400, d_model=16, n_heads=2, n_layers=1)
CONVNET = models.ConvNetConfig((3, 40, 40), 4, channels=(32, 32), hidden=())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "loss", "batch"),
    [
        (CONVNET, train.classification, (normal(14, 3, 40, 40), np.zeros(14, np.int32))),
        (GPT, train.language_modelling, np.zeros((6, 401), np.int32)),
    ],
    ids=["convnet", "gpt"],
)
def test_fsdp_gathers_weights_and_no_activation(key, config, loss, batch):
    model = jax.eval_shape(config.init, key)
    text = compiled_step(model, batch, learner(loss, devices=2, sharding="fsdp")).as_text()
    moved = re.findall(r"= (.*?) (all-gather|all-to-all|collective-permute)\(", text)
    shapes = {shape for found, _ in moved for shape in re.findall(r"\[([\d,]*)\]", found)}
    weights = {tuple(sorted(leaf.shape)) for leaf in jax.tree.leaves(model)}
    assert shapes
    shapes.discard("1")  # A word of dropout's key.
    assert {tuple(sorted(map(int, shape.split(",")))) for shape in shapes} <= weights


@pytest.mark.slow
@pytest.mark.release
def test_fsdp_on_four_devices_needs_under_half_of_one_devices_memory(key):
    config = models.GptConfig(vocab_size=1024, max_length=16, d_model=256, n_heads=4, n_layers=12)
    model, batch = jax.eval_shape(config.init, key), np.zeros((4, 17), np.int32)

    def memory(**options):
        trainer = learner(train.language_modelling, optax.adamw(1e-3), **options)
        found = compiled_step(model, batch, trainer).memory_analysis()
        return found.argument_size_in_bytes + found.temp_size_in_bytes, found.temp_size_in_bytes

    (whole, _), (sharded, temporary) = memory(devices=1), memory(devices=4, sharding="fsdp")
    assert sharded < whole / 2
    assert temporary < 0.6 * 4 * model.num_params()  # Neither the weights nor their gradients.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 2e-6), ({"activation_checkpointing": True}, 2e-6), ({"precision": "bfloat16"}, 2**-8)],
    ids=["plain", "recomputed", "bfloat16"],
)
def test_fsdp_by_block_matches_one_device(key, options, tolerance):
    """With dropout, BatchNorm, a block without weights, and a frozen and a tied weight."""
    first, second = make_block(key), make_block(jax.random.key(1))
    second = bj.replace_at(second, "linear.weight", first.linear.weight)
    model = nn.Sequential(first, nn.Relu(), second, make_block(key).no_grad("linear.weight"))
    one, two = (
        learner(**options, **more).fit(model, loader(6), loader(3))
        for more in ({}, {"devices": 2, "sharding": "fsdp"})
    )
    assert_trees_close(two.model, one.model, tolerance)
    assert two.history == [pytest.approx(entry, abs=4 * tolerance) for entry in one.history]
