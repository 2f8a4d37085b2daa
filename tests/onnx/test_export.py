import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import burnjax as bj
from burnjax import extend, models, nn, ops
from burnjax.onnx.exporter import api
from tests.helpers import drawn, normal
from tests.models.tiny import TOKENS, tiny
from tests.onnx.support import Function, assert_same, check_export, in_runtime

BATCH_AND_LENGTH = {0: "batch", 1: "length"}


def test_layers_are_onnx_ops_with_named_weights(path, key):
    model = drawn(lambda: models.ConvNetConfig((1, 8, 8), 3, channels=(2,), hidden=()).init(key))
    nodes = check_export(path, model, [normal(2, 1, 8, 8)], [normal(5, 1, 8, 8)])
    assert nodes == ["Conv", "BatchNormalization", "MaxPool", "Relu", "Reshape", "Gemm"]
    graph = onnx.load(path).graph
    assert {x.name for x in graph.initializer} >= model.into_record().keys()
    assert [x.name for x in (*graph.input, *graph.output)] == ["x", "output"]


@pytest.mark.slow
@pytest.mark.parametrize(("config", "op"), [(nn.BiLstmConfig, "LSTM"), (nn.BiGruConfig, "GRU")])
def test_a_recurrent_layer_is_one_op_and_heeds_lengths(path, key, config, op):
    layer = drawn(lambda: config(4, 3, True).init(key))
    inputs = [normal(3, 5, 4), np.array([5, 0, 2], np.int32)]
    dynamic = [BATCH_AND_LENGTH, {0: "batch"}]
    examples = [inputs[0][:2, :2], inputs[1][:2]]
    nodes = check_export(path, layer, examples, inputs, ["lengths"], dynamic=dynamic)
    assert (nodes.count(op), nodes.count("Scan")) == (2, 0)


@pytest.mark.slow
def test_a_warp_is_one_grid_sample_at_any_size(path):
    def warp(x, transform):
        return ops.grid_sample_2d(x, ops.affine_grid_2d(transform, x.shape), align_corners=True)

    examples, others = [normal(2, 2, 3, 4), normal(2, 2, 3)], [normal(3, 2, 6, 5), normal(3, 2, 3)]
    dynamic = [{0: "batch", 2: "height", 3: "width"}, {0: "batch"}]
    nodes = check_export(path, Function(warp), examples, others, dynamic=dynamic)
    assert nodes.count("GridSample") == 1


EVERYDAY = {
    "slices": lambda x: x[:, -1] + x[:, ::-2].sum(1) + x[:, 1:, 0].mean(1, keepdims=True),
    "indices": lambda x: x[jnp.arange(x.shape[0]), x[..., 0].argmax(1)],
    "updates": lambda x: x.at[:, 0].set(1.0).at[..., jnp.array([1, 1, 9])].add(2.0),
    "dynamic_slice": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice_in_dim(x, x[0, 0].argmax() + 9, 2, 2), (0, 0, x[0, 0].argmin())
    ),
    "einsum": lambda x: jnp.einsum("blc,bmc,bmd->dbl", x, x, x),
    "shapes": lambda x: jnp.tile(jnp.stack([x, -x], 2), 2).reshape(x.shape[0], -1) / x.shape[1],
    "padding": lambda x: lax.pad(
        jnp.pad(x, [(0, 0), (1, 2), (0, 0)], "edge"), 7.0, [(0, 0, 0), (1, -1, 2), (0, 1, 1)]
    ),
    "masks": lambda x: jnp.tril(x @ x.mT) + jnp.eye(x.shape[1]) * (x > 0).any(2)[..., None],
    "sorting": lambda x: (jnp.sort(x, 1), jnp.argsort(-x.round(), 2), *lax.top_k(x, 2)),
    "running_extremes": lambda x: (jax.lax.cummax(x, 1), jax.lax.cummin(x, 1, reverse=True)),
    "statistics": lambda x: (x.std(1), jax.nn.logsumexp(x, (1, 2)), jnp.cumsum(x, 1)),
    "small values": lambda x: (1e9 * jnp.log1p(x * 1e-9), 1e9 * jnp.expm1(x * 1e-9)),
    "jax.nn": lambda x: (jax.nn.gelu(x, False), jax.nn.softplus(x), jax.nn.one_hot(x.argmax(2), 4)),
    "windows": lambda x: [
        lax.reduce_window(x, start, op, (1, 2, 2), (1, 1, 2), [(0, 0), (1, 1), (0, 1)])
        for start, op in ((0.0, lax.add), (-np.inf, lax.max))
    ],
    "unfolding": lambda x: ops.unfold4d(x[:, None], 2, padding=1),
    "convolution": lambda x: lax.conv_general_dilated(
        x, normal(3, 4, 2), [1], [(2, 1)], [2], dimension_numbers=("NWC", "WIO", "NWC")
    ),
    "branches": lambda x: lax.switch(x[0, 0].argmax(), [jnp.sin, jnp.cos, jnp.abs], x),
    "loops": lambda x: (
        lax.while_loop(lambda y: abs(y).max() < 50, lambda y: 2 * y + x, x),
        lax.fori_loop(0, 3, lambda at, y: y * at + x, x),
        *lax.scan(lambda c, row: (c / 2 + row, c), x[:, 0], x.swapaxes(0, 1), reverse=True),
    ),
    "vmap of an op": lambda x: jax.vmap(lambda row: ops.softmax(row, 0))(x),
    "grad of an op": lambda x: jax.grad(lambda x: ops.gelu(x).sum())(x),
    "an op named like a built-in one": extend.elementwise_op(
        "gelu", lambda xp, x: 2 * x, lambda xp, dy, x: 2 * dy
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_jax_with_a_free_batch_and_length(path, name):
    with jax.numpy_rank_promotion("allow"):
        inputs = [normal(2, 3, 4)], [normal(3, 6, 4)]
        check_export(path, Function(EVERYDAY[name]), *inputs, dynamic=BATCH_AND_LENGTH)


def test_an_op_without_an_onnx_form_is_refused_with_its_line(path):
    def spectrum(x):
        return jnp.linalg.eigvalsh(x)

    line = f"test_export.py:{spectrum.__code__.co_firstlineno + 1}"
    with pytest.raises(bj.InputError, match=f"the JAX op eigh .*{line}"):
        bj.onnx.export(Function(spectrum), path, normal(2, 3, 3))
    assert not path.exists()


@pytest.mark.parametrize(
    ("inputs", "dynamic", "message"),
    [
        ([], None, "one array or more"),
        ([normal(2), normal(3)], None, "got 3 for the dim 'batch' of input_1, but 2"),
        ([normal(2)], {"x": {0: "batch"}}, "expected a dict like"),
        ([normal(2, 4)], BATCH_AND_LENGTH, "leave that dim out of `dynamic`"),
    ],
)
def test_bad_arguments(path, inputs, dynamic, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bj.onnx.export(Function(lambda x: x @ jnp.ones(4)), path, *inputs, dynamic=dynamic)


def test_adapters_are_merged_and_large_weights_go_beside_the_file(path, key, monkeypatch):
    monkeypatch.setattr(api, "_MAX_INLINE_BYTES", 100)
    layer = nn.quantize(nn.LinearConfig(32, 32).init(key))
    layer = nn.apply_lora(layer, 2, key=key).with_params({"weight.lora_b": normal(2, 32)})
    for _ in range(2):
        assert check_export(path, layer, [normal(2, 32)], [normal(3, 32)]) == ["Gemm"]
    assert path.with_suffix(".onnx.data").stat().st_size == 4 * 32 * 32
    assert path.with_suffix(".onnx.data").stat().st_mode == path.stat().st_mode
    assert_same(bj.onnx.load(path)(normal(3, 32)), layer(normal(3, 32)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_tokens_or_a_length_out_of_range_give_nan(path, name):
    bj.onnx.export(tiny(name), path, TOKENS.astype(np.int64), dynamic=BATCH_AND_LENGTH)
    for tokens in (
        np.array([[3, -1]]),
        np.array([[3, 13]]),
        np.array([[3, 2**32 + 1]]),
        np.full((1, 600), 3),
    ):
        assert np.isnan(in_runtime(path, tokens)[0]).any()


@pytest.mark.parametrize("has_x64", [False, True])
def test_an_id_past_32_bits_is_out_of_range(path, has_x64):
    ids = np.array([1, 2**32 + 1, 1 - 2**32, 2**31, 2**40 + 2**31, 2**63 - 1] * 3)
    table = normal(3, 2)
    for model in (
        nn.Embedding(bj.Param(table)),
        Function(lambda x: jnp.take(table, x.clip(-9), 0)),
    ):
        with jax.enable_x64(has_x64):
            bj.onnx.export(model, path, ids[None])
        (rows,) = in_runtime(path, ids[None])[0]
        assert (rows[::6] == table[1]).all()
        assert np.isnan(rows[ids != 1]).all()
