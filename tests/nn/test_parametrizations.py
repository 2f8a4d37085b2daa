"""LoRA, quantization, weight norm and spectral norm: every reader of a weight sees one function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import nn, store, train
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, assert_trees_equal, drawn, needs_torch, normal
from tests.models.tiny import CONFIGS, TOKENS

KEY = jax.random.key(0)
CHANGES = {
    "lora": lambda model: nn.apply_lora(model, 2, key=KEY, alpha=3),
    "8 bits": lambda model: nn.quantize(model, block=3),
    "4-bit lora": lambda model: nn.apply_lora(nn.quantize(model, 4, block=4), 2, key=KEY),
    "weight_norm": nn.weight_norm,
    "spectral_norm": lambda model: nn.spectral_norm(model, key=KEY),
}


def changed(change, config):
    """With adapters that are not zero."""

    def make(model):
        model = CHANGES[change](model)
        return model.with_params({id: x + 0.1 for id, x in model.params().items()}).valid()

    return compiled(make)(drawn(lambda: config.init(KEY)))


@pytest.mark.parametrize("change", CHANGES)
def test_the_fused_loss_and_a_recurrent_cell_see_the_changed_weights(change):
    @compiled
    def results(gpt, lstm):
        logits, cache = gpt.decode(TOKENS, gpt.init_cache(3, 8))
        return train.language_modelling(gpt, TOKENS).loss, logits, cache, lstm(normal(2, 3, 4))

    models = (
        changed(change, CONFIGS["gpt2"].replace(n_layers=1)),
        changed(change, nn.LstmConfig(4, 3, True)),
    )
    plain = list(map(compiled(nn.remove_parametrizations), models))
    assert plain[0].head.weight is plain[0].embedding.token.weight
    assert_trees_close(results(*models), results(*plain), 1e-4)


@pytest.mark.parametrize("layout", ["row", "col"])
def test_lora_starts_unchanged_trains_its_adapters_alone_and_merges(layout):
    layer, x = drawn(lambda: nn.LinearConfig(4, 3, layout=layout).init(KEY)), normal(5, 4)
    adapted = nn.apply_lora(layer, 2, key=KEY, alpha=6)
    assert_trees_equal(adapted(x), layer(x))
    assert (adapted.d_input, adapted.d_output) == (4, 3)
    a, b = normal(4, 2), normal(2, 3)
    tuned = adapted.with_params(params := {"weight.lora_a": a, "weight.lora_b": b})
    assert list(adapted.params()) == list(params)
    assert_trees_close(tuned(x), layer(x) + 3 * x @ a @ b)
    merged = nn.merge_lora(tuned)
    assert list(merged.params()) == ["weight", "bias"]
    assert_trees_close(merged(x), tuned(x))


def test_a_frozen_weight_gets_no_gradient_work():
    model = jax.eval_shape(lambda: nn.apply_lora(nn.LinearConfig(24, 40).init(KEY), 2, key=KEY))
    step = train.Step(train.regression, optax.adam(0.1))
    state, batch = jax.eval_shape(step.init, model), (normal(7, 24), normal(7, 40))
    assert max(x.size for x in jax.tree.leaves(state.optimizer_state)) == 2 * 40
    assert "-> tensor<24x40xf32>" not in jax.jit(step).lower(state, batch).as_text()


@pytest.mark.parametrize(
    ("bits", "block", "bound"),
    [(8, None, 0.5 / 127), (8, 16, 0.5 / 127), (4, None, 1 / 7), (4, 6, 1 / 7)],
)
def test_a_quantized_weight_is_within_a_step_of_its_own_channel(bits, block, bound):
    weight = normal(70, 5) * np.float32([1, 100, 0, 1e-3, 1])
    layer = nn.quantize(nn.Linear(bj.Param(weight)), bits, block=block)
    restored = nn.dequantize(layer)
    assert (abs(restored.weight.value - weight) <= 1.001 * bound * abs(weight).max(0)[None]).all()
    assert (layer.params(), list(restored.params())) == ({}, ["weight"])
    assert layer.weight.data.array.nbytes <= 96 * 5 * bits / 8


@pytest.mark.parametrize("bits", [8, 4])
def test_gradients_through_quantized_weights_are_those_of_their_floats(bits):
    layer = nn.quantize(nn.Linear(bj.Param(normal(10, 3))), bits, block=4).require_grad()

    def gradients(apply):
        def loss(params, x):
            return jnp.sin(apply(layer.with_params(params), x)).sum()

        return compiled(jax.grad(loss, (0, 1)))(layer.params(), normal(2, 5, 10))

    assert_trees_close(gradients(nn.Linear.forward), gradients(lambda y, x: x @ y.matrix), 1e-4)


def test_mixed_precision_reaches_adapters_and_quantized_weights():
    model = jax.eval_shape(lambda: CHANGES["4-bit lora"](CONFIGS["llama"].init(KEY)))
    step = train.Step(train.language_modelling, optax.sgd(0.1), precision="bfloat16")
    program = jax.jit(step).lower(jax.eval_shape(step.init, model), TOKENS).as_text()
    products = [x for x in program.splitlines() if "dot_general" in x and "batching" not in x]
    assert sum(x.endswith("bf16>") for x in products) > 0.8 * len(products)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"activation_checkpointing": True}, {"devices": 2, "sharding": "fsdp"}]
)
def test_adapters_over_quantized_weights_train_alike_by_block(options, tmp_path):
    def trained(**options):
        learner = train.Learner(train.language_modelling, optax.sgd(0.1), progress=False, **options)
        return jax.device_get(learner.fit(model, [TOKENS[:2]] * 2).model.params())

    model = changed("4-bit lora", CONFIGS["llama"])
    assert_trees_close(trained(directory=tmp_path, **options), trained(), 1e-4)


NORMALIZED = {
    "Linear": (nn.LinearConfig(2, 3), (2, 3), normal(4, 2)),
    "Embedding": (nn.EmbeddingConfig(4, 3), (4, 3), np.array([3, 0, 3])),
    "Conv1d": (nn.Conv1dConfig(2, 3, 2), (2, 3, 2), normal(4, 2, 5)),
    "ConvTranspose1d": (nn.ConvTranspose1dConfig((2, 3), 2), (2, 3, 2), normal(4, 2, 5)),
}


@needs_torch
@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * ("Conv" not in x)) for x in NORMALIZED]
)
def test_a_normalized_layer_trains_as_pytorchs(kind, name):
    import torch

    config, sizes, x = NORMALIZED[name]
    plain, theirs = drawn(lambda: config.init(KEY)), getattr(torch.nn, name)(*sizes)
    laid_out = np.transpose if name == "Linear" else np.asarray
    theirs.load_state_dict(
        {id: torch.tensor(laid_out(np.array(y))) for id, y in plain.into_record().items()}
    )
    ours, theirs = CHANGES[kind](plain), getattr(torch.nn.utils.parametrizations, kind)(theirs)
    if kind == "spectral_norm":  # From one vector, which has not converged.
        v = normal(*ours.weight.v.array.shape)
        ours, theirs.parametrizations.weight[0]._v = (
            bj.replace_at(ours, "weight.v", v),
            torch.tensor(v),
        )

    def loss(params):
        y, after = ours.with_params(params).apply(x)
        return jnp.sin(y).sum(), (y, after)

    gradients, (output, after) = compiled(jax.grad(loss, has_aux=True))(ours.params())
    (expected := theirs(torch.tensor(x))).sin().sum().backward()
    assert_trees_close(output, expected.detach().numpy())
    found = [laid_out(gradients[id]) for id in ours.params() if id != "bias"]
    assert_trees_close(found, [y.grad.numpy() for y in theirs.parametrizations.parameters()], 1e-4)
    assert_trees_close(after.valid()(x), theirs.eval()(torch.tensor(x)).detach().numpy())


def test_a_file_of_adapters_is_small_and_needs_the_same_base(tmp_path):
    path, config = tmp_path / "adapters.safetensors", nn.LinearConfig(64, 64)
    store.save(tuned := changed("lora", config), path, trainable_only=True)
    assert list(store.read(path)) == ["weight.lora_a", "weight.lora_b"]
    start = CHANGES["lora"](drawn(lambda: config.init(KEY))).valid()
    assert_trees_equal(store.load(start, path), tuned)
    for other in (CHANGES["lora"](config.init(KEY)), jax.eval_shape(lambda: start)):
        with pytest.raises(bj.InputError, match="only trainable weights"):
            store.load(other, path)


def test_a_quantized_model_is_saved_as_it_is_and_only_in_its_own_layout(tmp_path):
    model, path = changed("4-bit lora", nn.LinearConfig(8, 3)), tmp_path / "model.safetensors"
    store.save(model, path)
    blank = jax.eval_shape(lambda: CHANGES["4-bit lora"](nn.LinearConfig(8, 3).init(KEY)))
    assert_trees_equal(store.load(blank, path).valid(), model)
    with pytest.raises(ValueError, match="remove_parametrizations"):
        store.save(model, path, layout="pytorch")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.apply_lora(x, 2, key=KEY, pattern="wieght"), "Did you mean 'weight'"),
        (lambda x: nn.apply_lora(CHANGES["lora"](x), 2, key=KEY), "merge_lora first"),
        (lambda x: nn.apply_lora(x, 0, key=KEY), "rank=0"),
        (lambda x: nn.quantize(x, 5), "expected 8 or 4"),
        (lambda x: nn.quantize(x, 4, block=3), "an even number"),
        (lambda x: nn.quantize(nn.quantize(x)), "Quantized already"),
        (lambda x: nn.quantize(x.map(lambda _, y: y.at[0].set(np.nan))), "NaN or infinity"),
        (lambda x: nn.quantize(x)(normal(2, 5)), r"expected \(\.\.\., 4\)"),
        (lambda x: nn.weight_norm(nn.Relu()), "the weight of no Linear"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(drawn(lambda: nn.LinearConfig(4, 3).init(KEY)))


@pytest.mark.parametrize(
    ("name", "shape"), [("lora_a", (255, 2)), ("lora_b", (3, 256)), ("lora_b", (2, 255))]
)
def test_an_adapter_of_another_shape_is_refused(key, name, shape):
    """The layer is large enough for the native kernel, which trusts its shapes."""
    layer = nn.apply_lora(nn.Linear(bj.Param(np.eye(256))), 2, key=key)
    layer = bj.replace_at(layer, f"weight.{name}", bj.Param(np.ones(shape)))
    with pytest.raises(ValueError, match=r"linear got .* but expected"):
        layer(np.ones((64, 256), np.float32))


def bits_of(model):
    parts = bj.named_modules(model).items()
    return {
        id: {"int8": 8, "uint8": 4}[x.data.array.dtype.name]
        for id, x in parts
        if hasattr(x, "data")
    }


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_head_and_the_embedding_keep_8_bits_unless_a_pattern_is_given(is_tied):
    config = CONFIGS["llama"].replace(n_layers=1, tie_embeddings=is_tied)

    def bits(**options):
        return bits_of(jax.eval_shape(lambda: nn.quantize(config.init(KEY), 4, **options)))

    assert [id for id, x in bits().items() if x == 8] == ["embedding.weight", "head.weight"]
    assert bits(pattern="*") == dict.fromkeys(bits(), 4)


@pytest.mark.parametrize(("d_output", "last"), [(9, 8), (5, 4)])
def test_a_head_under_any_name_keeps_8_bits(d_output, last):
    configs = nn.EmbeddingConfig(9, 4), nn.LinearConfig(4, 4), nn.LinearConfig(4, d_output)
    model = jax.eval_shape(lambda: nn.quantize(nn.Sequential(*(x.init(KEY) for x in configs)), 4))
    assert list(bits_of(model).values()) == [8, 4, last]


STACKED = {
    "row": (nn.LinearConfig(4, 4), normal(2, 4)),
    "col": (nn.LinearConfig(4, 4, layout="col"), normal(2, 4)),
    "conv": (nn.Conv1dConfig(4, 4, 3, padding="same"), normal(2, 4, 5)),
}


@pytest.mark.parametrize(
    ("change", "name"),
    [(x, "row") for x in CHANGES]
    + [("4-bit lora", "col"), ("weight_norm", "conv"), ("spectral_norm", "conv")],
)
def test_stacked_layers_are_changed_as_each_would_be(change, name, tmp_path):
    config, x = STACKED[name]
    stack = drawn(lambda: jax.vmap(config.init)(jax.random.split(KEY, 3)))

    @compiled
    def results(stack):
        model = CHANGES[change](stack)
        start = (
            model.valid().weight.value,
            jax.vmap(lambda y: CHANGES[change](y).valid().weight.value)(stack),
        )
        model = model.with_params({id: y + 0.1 for id, y in model.params().items()})
        model = bj.apply(bj.scan, model, x)[1].valid()
        plain = nn.remove_parametrizations(model), nn.dequantize(nn.merge_lora(model))
        return model, start, [bj.scan(each, x) for each in (model, *plain)]

    model, start, (output, *others) = results(stack)
    # The power iteration starts from other vectors.
    assert_trees_close(*start, 0.02 if change == "spectral_norm" else 1e-5)
    assert_trees_close(others, [output] * 2, 1e-4)
    if "lora" in change:
        assert len(np.unique(model.weight.lora_a.array, axis=0)) == 3
    store.save(model, tmp_path / "model.bpk")
    assert_trees_equal(store.load(jax.eval_shape(lambda: model), tmp_path / "model.bpk"), model)
