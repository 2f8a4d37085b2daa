"""With BURNJAX_TEST_DEVICES=8, as in `.ci/release mesh`, these run on a 2x2x2 mesh."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec as P

import burnjax as bj
from benchmarks.collectives import collectives, gathered_weights
from burnjax import data, models, nn, ops, store, train
from burnjax.core.flatten import FlatModule
from burnjax.testing.assertions import value_and_gradients
from burnjax.train import memory
from burnjax.train.mesh import make_mesh
from tests.helpers import assert_trees_close, assert_trees_equal, compilations, make_block, normal
from tests.train.decoders import CONFIGS, batches, decoder
from tests.train.helpers import AtStep, learner, loader

ON_EIGHT = jax.device_count() == 8
MESH = {**({"data": 2} if ON_EIGHT else {}), "fsdp": 2, "tensor": 2}
VARIANTS = {"full": (False, False), "lora and packing": (True, True)}
_ALWAYS = [("qwen3_moe", "full"), ("gpt", "lora and packing")]


def specs_of(model):
    return {x.id: x.array.sharding.spec for x in FlatModule(model).leaves}


def language_learner(**options):
    return learner(train.language_modelling, optax.sgd(0.5, 0.9), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant"), [(x, y) for x in CONFIGS for y in VARIANTS] if ON_EIGHT else _ALWAYS
)
def test_a_decoder_trains_as_on_one_device_and_gathers_no_weight_along_the_tensor_axis(
    name, variant
):
    lora, packed = VARIANTS[variant]
    model, rows, sharded = decoder(name, lora), batches(packed), language_learner(mesh=MESH)
    one, many = (each.fit(model, rows) for each in (language_learner(), sharded))
    assert_trees_close(many.model, one.model, 1e-5)
    assert many.history == [pytest.approx(x, abs=1e-5) for x in one.history]
    assert specs_of(many.model) == nn.partition_specs(model, MESH)

    steps = sharded._steps_for(model)
    batch = steps.mesh.put_rows((rows[0], np.ones(len(batches()[0]), bool)))
    text = steps.train_step.lower(many.state, *batch, len(batch[1])).compile().as_text()
    found = list(collectives(text, MESH))
    assert {("all-gather", ("fsdp",)), ("all-reduce", ("tensor",))} <= {x[:2] for x in found}
    split = [x.shape for x in jax.tree.leaves(many.model) if "tensor" in x.sharding.spec]
    assert not gathered_weights(found, set(split), 2)


def test_a_weight_that_is_gathered_along_the_tensor_axis_would_be_noticed():
    mesh = make_mesh(MESH)
    x = jax.device_put(normal(6, 8), NamedSharding(mesh, P("fsdp", "tensor")))
    gather = jax.jit(jnp.sin, out_shardings=NamedSharding(mesh, P("fsdp")))
    found = list(collectives(gather.lower(x).compile().as_text(), MESH))
    assert [x.sent_bytes for x in gathered_weights(found, {(6, 8)}, 2)] == [3 * 4 * 4]


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    model, fit = decoder("qwen3"), lambda x: x.fit(model, batches(), resume=True).model
    options = {"ema_decay": 0.5, "accumulate": 2, "restore_best": True}
    fit(language_learner(directory=tmp_path / "a", mesh=MESH, **options))
    moved = fit(language_learner(directory=tmp_path / "a", mesh={"tensor": 4}, epochs=2, **options))
    assert_trees_close(moved, fit(language_learner(directory=tmp_path / "b", epochs=2, **options)))


def test_the_state_is_split_as_the_weights_are_and_the_step_compiles_once(key):
    seen, model = [], nn.GatedMlpConfig(4, 8).init(key)
    look = AtStep(3, lambda x: seen.append(jax.tree.map(lambda y: y.sharding.spec, x.state)))
    with compilations() as names:
        learner(optimizer=optax.adam(0.1), mesh=MESH, callbacks=[look], pad_batches=True).fit(
            model, loader()
        )
    assert seen[0].optimizer_state[0].nu["down.weight"] == P("fsdp", "tensor")
    assert seen[0].optimizer_state[0].nu["up.weight"] == P("tensor", "fsdp")
    assert sum("_train" in x["fun_name"] for x in names) == 1


@pytest.mark.parametrize("bias", [None, normal(12), np.repeat([0, -np.inf], 6).astype("float32")])
def test_the_fused_loss_takes_a_split_vocabulary(bias):
    hidden, weight, targets = normal(8, 5), normal(5, 12), np.arange(8) * 5 % 12 - 1
    targets = targets if bias is None or bias[-1] > -np.inf else targets % 6
    options = {"pad_tokens": [-1], "smoothing": 0.1 * (bias is None)}
    loss = jax.jit(
        functools.partial(
            value_and_gradients,
            lambda x, w, *b: ops.linear_cross_entropy(x, w, targets, *b, **options),
        )
    )
    inputs = [hidden, weight, *[bias] * (bias is not None)]
    specs = [NamedSharding(make_mesh(MESH), x) for x in (P("fsdp"), P(None, "tensor"), P("tensor"))]
    sharded = jax.device_put(inputs, specs[: len(inputs)])
    assert_trees_close(loss(*sharded), loss(*inputs))
    found = list(collectives(loss.lower(*sharded).compile().as_text(), MESH))
    assert not gathered_weights(found, {weight.shape}, 2)


def test_each_kind_of_weight_follows_its_layer(key):
    def specs(model):
        return nn.partition_specs(jax.eval_shape(model), {"tensor": 2})

    mlp = nn.GatedMlpConfig(64, 128, bias=True).init(key)
    lora = specs(lambda: nn.apply_lora(nn.quantize(mlp, 4), 2, key=key))
    assert {id: spec for id, spec in lora.items() if spec and not id.startswith("gate")} == {
        "up.weight.base.data": P("tensor"),
        "up.weight.base.scale": P("tensor"),
        "up.weight.lora_b": P(None, "tensor"),
        "up.bias": P("tensor"),
        "down.weight.base.data": P(None, "tensor"),
        "down.weight.base.scale": P(None, "tensor"),
        "down.weight.lora_a": P("tensor"),
    }
    experts = specs(lambda: nn.MixtureOfExpertsConfig(4, 6).init(key))
    assert experts["experts.down.weight"] == P(None, None, "tensor")
    odd = specs(lambda: CONFIGS["gpt"].replace(vocab_size=41).init(key))
    assert odd["embedding.token.weight"] == P()
    assert odd["encoder.layers.0.mha.query.weight"] == P(None, "tensor")


def test_a_model_of_ones_own_declares_a_plan(key):
    class Own(bj.Module):
        layers: list

        tp_plan: ClassVar = {"layers.0": "colwise", "layers.*.down": "replicate"}

    model = Own([nn.LinearConfig(4, 4).init(key), nn.GatedMlpConfig(4, 4).init(key)])
    specs = nn.partition_specs(model, {"tensor": 2})
    assert list(specs.values()) == [P(None, "tensor"), P("tensor"), P("tensor"), P("tensor"), P()]
    for plan, message in ({"layer.0": "colwise"}, "'layers.0'"), ({"*": "column"}, "colwise"):
        Own.tp_plan = plan
        with pytest.raises(ValueError, match=message):
            nn.partition_specs(model, {"tensor": 2})


@pytest.mark.parametrize("options", [{}, {"devices": 4}])
def test_a_model_that_is_sharded_by_hand_stays_so(key, options):
    mesh = jax.make_mesh((2, 2), ("x", "model"), devices=jax.devices()[:4])
    model = make_block(key).to_device(NamedSharding(mesh, P("model")))
    with jax.set_mesh(mesh if options else None):
        trained = learner(**options).fit(model, loader(), loader()).model
    assert {x.sharding for x in jax.tree.leaves(trained)} == {NamedSharding(mesh, P("model"))}
    assert_trees_close(trained, learner().fit(make_block(key), loader()).model)
    with pytest.raises(bj.InputError, match=r"sharded by hand .* train\.shard"):
        learner(mesh={"fsdp": 2}).fit(model, loader())


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS if ON_EIGHT else ["qwen3_5"])
def test_a_decoder_runs_on_explicit_axes(name):
    mesh, model = jax.make_mesh(tuple(MESH.values()), tuple(MESH)), decoder(name).valid()
    batch = batches(packed=True)[0] | {"attention_mask": np.tri(8, 12, 6, dtype=np.int32)}

    @jax.jit
    def run(model, batch):
        loss = lambda x: train.language_modelling(model.with_params(x), batch).loss.mean()  # noqa: E731
        return model(batch["input_ids"]), jax.grad(loss)(model.params())

    expected, model = run(model, batch), train.shard(model, mesh)
    with jax.set_mesh(mesh):
        assert_trees_close(run(model, jax.device_put(batch, P("fsdp"))), expected)
    assert_trees_close(model(batch["input_ids"]), expected[0])


def test_an_op_keeps_explicit_axes_where_their_dims_stay():
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices()[:4])
    x, weight = (
        jax.device_put(normal(4, 4), NamedSharding(mesh, y)) for y in (P("a"), P(None, "b"))
    )
    assert jax.typeof(ops.relu(ops.linear(x, weight))).sharding.spec == P("a", "b")
    with jax.set_mesh(mesh):
        dweight = jax.grad(lambda w: ops.linear(x, w).sum())(weight)
    assert jax.typeof(dweight).sharding.spec == P(None, "b")


def test_padding_stays_out_of_a_steps_loss_on_explicit_axes(key):
    def loss(model, batch):
        return train.Output(ops.cross_entropy(model(batch[0]), batch[1], reduction="none").sum(1))

    step, model = train.Step(loss, optax.sgd(1)), nn.EmbeddingConfig(4, 4).init(key)
    batch = step.prepare(data.PaddingBatcher()([(np.arange(n), np.arange(n)) for n in (1, 4)]))
    expected, _ = jax.jit(step)(step.init(model), batch)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("fsdp",), devices=jax.devices()[:2])):
        found, _ = jax.jit(step)(
            step.init(train.shard(model, mesh)), jax.device_put(batch, P("fsdp"))
        )
    assert_trees_close(found.model, expected.model)


def test_a_loss_may_name_the_axes_of_the_mesh_that_is_set(key):
    def loss(model, batch):
        logits = jax.lax.with_sharding_constraint(model(batch[0]), P(None, "model"))
        return train.Output(ops.cross_entropy(logits, batch[1], reduction="none"))

    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    model = nn.LinearConfig(4, 4).init(key)
    with jax.set_mesh(mesh):
        trained = (
            learner(loss).fit(model.to_device(NamedSharding(mesh, P("model"))), loader()).model
        )
    assert_trees_close(trained, learner().fit(model, loader()).model)


def test_a_model_is_made_saved_and_loaded_in_shards(key, tmp_path):
    config = CONFIGS["mixtral"].replace(n_layers=1)
    model, specs = train.init_sharded(config.init, key, MESH), nn.partition_specs
    assert specs_of(model) == specs(model, MESH)
    assert_trees_close(model, config.init(key), 1e-7)
    models.save_pretrained(model, tmp_path)
    store.save(model, path := tmp_path / "record.safetensors")
    blank = train.shard(jax.eval_shape(config.init, key), MESH)
    for loaded in models.from_pretrained(tmp_path, mesh=MESH), store.load(blank, path):
        assert specs_of(loaded) == specs_of(model)
        assert_trees_equal(loaded.into_record(), model.into_record())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": {"model": 2}}, "tensor"),
        ({"mesh": {"data": 0}}, "greater than 0"),
        ({"mesh": {"data": 2}, "devices": 2}, "short for a mesh"),
        ({"mesh": {"data": 4, "tensor": 4}}, "16, but JAX has only"),
    ],
)
def test_a_bad_mesh_is_explained(key, options, message):
    with pytest.raises(bj.InputError, match=message):
        learner(**options).fit(make_block(key), loader())


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"directory": "run"}])
def test_a_step_that_cannot_fit_is_refused_before_it_runs(key, options, monkeypatch, tmp_path):
    def wide(model, batch):
        hidden = model(batch)[:, 0]
        return train.Output(jnp.sort(hidden[:, None] * hidden[None])[:, 1])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memory, "max_bytes", lambda mesh: 10**9)
    model, rows = nn.LinearConfig(1, 1).init(key), np.ones((2**14, 1), np.float32)
    with pytest.raises(bj.InputError, match=r"room for 1.0 GB.* batch_size.*checkpointing.*mesh"):
        learner(wide, **options).fit(model, [rows])
    assert learner(wide, **options).fit(model, [rows[:99]]).step == 1
