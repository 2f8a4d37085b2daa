"""Models go to PyTorch and Flax and come back, and compute the same there."""

import jax
import numpy as np
import pytest
from flax import linen, serialization

import burnjax as bj
from burnjax import nn, store
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, assert_trees_equal, drawn, needs_torch, normal
from tests.nn.catalogue import CATALOGUE, build


def shapes_of(model):
    return jax.eval_shape(lambda: model)


@pytest.mark.parametrize("layout", ["burn", "pytorch", "flax"])
def test_every_layer_comes_back_from_each_layout(key, tmp_path, layout):
    configs = [
        config for config, _ in CATALOGUE if not type(config).__name__.endswith("LossConfig")
    ]
    model = drawn(lambda: nn.Sequential([build(config, key) for config in configs]))
    for name in ("x.safetensors", "x.bpk"):
        store.save(model, tmp_path / name, layout=layout)
        assert_trees_equal(store.load(shapes_of(model), tmp_path / name), model)


def images(tnn, key):
    ours = nn.Sequential(
        nn.Conv2dConfig((2, 4), 2).init(key),
        nn.BatchNormConfig(4).init(),
        nn.PReluConfig().init(),
        nn.ConvTranspose2dConfig((4, 2), 2).init(key),
        nn.InstanceNormConfig(2).init(),
        nn.LinearConfig(4, 4).init(key),
        nn.RmsNormConfig(4).init(),
    )
    first = tnn.Conv2d(2, 4, 2), tnn.BatchNorm2d(4), tnn.PReLU(), tnn.ConvTranspose2d(4, 2, 2)
    rest = tnn.InstanceNorm2d(2, affine=True), tnn.Linear(4, 4), tnn.RMSNorm(4, 1e-5)
    return ours, tnn.Sequential(*first, *rest), [normal(2, 2, 4, 4)]


def encoder(tnn, key):
    layer = tnn.TransformerEncoderLayer(4, 2, 6, activation="gelu", batch_first=True)
    theirs = tnn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return nn.TransformerEncoderConfig(4, 6, 2, 2).init(key), theirs, [normal(2, 3, 4)]


def decoder(tnn, key):
    layer = tnn.TransformerDecoderLayer(
        4, 2, 4, activation="gelu", batch_first=True, norm_first=True
    )
    ours = nn.TransformerDecoderConfig(4, 4, 2, 1, norm_first=True).init(key).layers[0]
    return ours, layer, [normal(2, 3, 4), normal(2, 5, 4, seed=1)]


def lstm(tnn, key):
    theirs = tnn.LSTM(3, 3, batch_first=True, bidirectional=True)
    return nn.BiLstmConfig(3, 3, True).init(key), theirs, [normal(2, 4, 3)]


def gru(tnn, key):
    return nn.GruConfig(3, 3, True).init(key), tnn.GRU(3, 3, batch_first=True), [normal(2, 4, 3)]


@needs_torch
@pytest.mark.parametrize("pair", [images, encoder, decoder, lstm, gru])
def test_pytorch_loads_our_file_strictly_and_we_load_its_own(key, tmp_path, pair):
    import safetensors.torch
    import torch

    made = []
    ours = drawn(lambda: made.append(pair(torch.nn, key)) or made[0][0]).valid()
    _, theirs, inputs = made[0]
    store.save(ours, tmp_path / "x.safetensors", layout="pytorch")
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "x.safetensors"), strict=True)
    expected = jax.tree.leaves(theirs.eval()(*map(torch.tensor, inputs)))[0].detach().numpy()
    assert_trees_close(jax.tree.leaves(compiled(ours)(*inputs))[0], expected)
    torch.save(theirs.state_dict(), tmp_path / "x.pth")
    assert_trees_equal(store.load(shapes_of(ours), tmp_path / "x.pth"), ours)


class Stack(bj.Module):
    layers: list


@needs_torch
def test_lists_take_a_deep_lstm_and_a_sequential_with_gaps(key):
    import torch

    def loaded(make, theirs):
        tree = {"layers": {name: x.numpy() for name, x in theirs.state_dict().items()}}
        model = jax.eval_shape(lambda: Stack([make(), make()]))
        return store.load(model, tree, layout="pytorch").layers

    x, theirs = normal(2, 4, 3), torch.nn.LSTM(3, 3, num_layers=2, batch_first=True)
    first, second = loaded(lambda: nn.LstmConfig(3, 3, True).init(key), theirs)
    assert_trees_close(second(first(x)[0])[0], theirs(torch.tensor(x))[0].detach().numpy())
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Identity(), torch.nn.Linear(3, 3))
    first, second = loaded(lambda: nn.LinearConfig(3, 3).init(key), theirs)
    assert_trees_close(second(first(x)), theirs(torch.tensor(x)).detach().numpy())


def test_a_linen_model_loads_from_its_tree_and_from_its_file(key, tmp_path):
    theirs = linen.Sequential(
        [
            linen.Embed(5, 2),
            linen.Conv(4, (2,), padding="VALID"),
            linen.BatchNorm(use_running_average=True),
            linen.ConvTranspose(4, (3,), padding="VALID"),
            linen.MultiHeadDotProductAttention(2),
            linen.LayerNorm(epsilon=1e-5),
            linen.Dense(4),
        ]
    )

    def ours():
        return Stack(
            [
                nn.EmbeddingConfig(5, 2).init(key),
                nn.Conv1dConfig(2, 4, 2).init(key),
                nn.BatchNormConfig(4).init(),
                nn.ConvTranspose1dConfig((4, 4), 3).init(key),
                nn.MultiHeadAttentionConfig(4, 2).init(key),
                nn.LayerNormConfig(4).init(),
                nn.LinearConfig(4, 4).init(key),
            ]
        )

    tokens, rng = np.array([[0, 4, 2, 1]]), np.random.default_rng(0)
    shapes = jax.eval_shape(theirs.init, key, tokens)
    variables = jax.tree.map(lambda x: rng.uniform(0.1, 1, x.shape).astype(np.float32), shapes)
    (tmp_path / "x.msgpack").write_bytes(serialization.to_bytes(variables))
    model = store.load(jax.eval_shape(ours), variables).valid()
    assert_trees_equal(store.load(shapes_of(model), tmp_path / "x.msgpack"), model)

    def turned(x):
        return x.swapaxes(1, 2)

    forward = nn.Sequential(model.layers[0], turned, model.layers[1:4], turned, model.layers[4:])
    assert_trees_close(compiled(forward)(tokens), compiled(theirs.apply)(variables, tokens), 1e-4)


@pytest.mark.parametrize("layout", ["pytorch", "flax"])
@pytest.mark.parametrize(
    "config",
    [
        nn.LinearConfig(2, 3, layout="col"),
        nn.ConvTranspose1dConfig((2, 3), 4),
        nn.Conv2dConfig((2, 3), (1, 4)),
        nn.MultiHeadAttentionConfig(4, 2),
        nn.LstmConfig(2, 3, True),
    ],
    ids=lambda x: type(x).__name__,
)
def test_stacked_layers_are_saved_as_the_stack_of_each_ones_tensors(config, layout, key, tmp_path):
    def tensors(model):
        store.save(model, path, layout=layout)
        return store.read(path)

    path = tmp_path / "x.safetensors"
    stack = drawn(lambda: jax.vmap(config.init)(jax.random.split(key, 5)))
    each = [tensors(jax.tree.map(lambda x, at=at: np.asarray(x)[at], stack)) for at in range(5)]
    assert_trees_equal(tensors(stack), jax.tree.map(lambda *xs: np.stack(xs), *each))
    assert_trees_equal(store.load(jax.eval_shape(lambda: stack), path), stack)
