"""Real files from Burn's repository give the outputs that they should."""

import io
import json

import jax
import msgpack
import numpy as np
import pytest

import burnjax as bj
from burnjax import nn, ops, store
from burnjax.store.formats import burnpack
from burnjax.testing.assertions import compiled


class Chain(bj.Module):
    """Calls its parts in turn."""

    parts: dict

    def forward(self, x):
        for part in self.parts.values():
            x = part(x)
        return x


def chain(key, **parts):
    def build(part):
        if isinstance(part, list):
            return nn.Sequential([build(each) for each in part])
        if not isinstance(part, bj.Config):
            return part
        return part.init() if "Norm" in type(part).__name__ else part.init(key)

    return Chain({name: build(part) for name, part in parts.items()})


def flatten(x):
    return ops.flatten(x, 1)


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2dConfig((inputs, outputs), size, **options)


def two(config):
    return {"conv1": config, "conv2": config.replace(bias=False)}


def block(key, inputs):
    pool = nn.MaxPool2dConfig(2).init()
    return chain(key, conv=conv(inputs, 64), norm=nn.BatchNormConfig(64), act=ops.relu, pool=pool)


def network_a(key):
    dense = {"fc1": nn.LinearConfig(1600, 128), "a": ops.gelu, "fc2": nn.LinearConfig(128, 128)}
    blocks = {"conv1": block(key, 1), "conv2": block(key, 64)}
    return {**blocks, "flat": flatten, **dense, "b": ops.gelu, "fc3": nn.LinearConfig(128, 10)}


def network_c(key):
    convs = {"conv1": conv(1, 8), "a": ops.relu, "conv2": conv(8, 16), "b": ops.relu}
    convs |= {"conv3": conv(16, 24), "c": ops.relu, "norm1": nn.BatchNormConfig(24)}
    dense = {"fc1": nn.LinearConfig(11616, 32), "d": ops.relu, "fc2": nn.LinearConfig(32, 10)}
    last = {"norm2": nn.BatchNormConfig(10), "e": lambda x: ops.log_softmax(x, 1)}
    return {**convs, "flat": flatten, **dense, **last}


SMALL = {
    "linear.pt": {
        "fc1": nn.LinearConfig(2, 3),
        "a": ops.relu,
        "fc2": nn.LinearConfig(3, 4, bias=False),
    },
    "linear_with_bias.pt": {"fc1": nn.LinearConfig(2, 3)},
    "conv1d.pt": two(nn.Conv1dConfig(2, 2, 2)),
    "conv2d.pt": two(conv(2, 2, 2)),
    "conv_transpose1d.pt": two(nn.ConvTranspose1dConfig((2, 2), 2)),
    "conv_transpose2d.pt": two(nn.ConvTranspose2dConfig((2, 2), 2)),
    "batch_norm2d.pt": {"norm1": nn.BatchNormConfig(5)},
    "layer_norm.pt": {"norm1": nn.LayerNormConfig(2)},
    "group_norm.pt": {"norm1": nn.GroupNormConfig(2, 6)},
    "embedding.pt": {"embed": nn.EmbeddingConfig(10, 3)},
    "enum_depthwise_false.pt": {"conv": conv(2, 2)},
    "enum_depthwise_true.pt": {"conv_dconv": conv(2, 2, groups=2), "conv_pconv": conv(2, 2, 1)},
    "non_contiguous_indexes.pt": {"fc": [conv(2, 2, padding=1), ops.relu] * 5},
    "top_level_key.pt": {"conv1": conv(2, 2, 2)},
    "multi_layer.safetensors": {
        "conv1": conv(3, 4, padding=1),
        "norm1": nn.BatchNormConfig(4),
        "a": ops.relu,
        "flat": flatten,
        "fc1": nn.LinearConfig(256, 16),
    },
}


@pytest.fixture
def expected(shared):
    return json.loads((shared / "fixtures" / "expected.json").read_text())


def output(path, parts, key, x, **options):
    model = jax.eval_shape(lambda: chain(key, **parts(key)))
    rename = [
        (r"^conv\.(.conv)", r"conv_\1"),
        (r"^(conv.)\.(conv|norm)", r"\1.parts.\2"),
        ("^", "parts."),
    ]
    return compiled(store.load(model, path, rename=rename, **options).valid())(x)


@pytest.mark.parametrize("name", SMALL)
def test_a_small_pytorch_file(shared, expected, key, name):
    case, top = expected[f"pytorch/{name}"], "my_state_dict" if "top" in name else None
    path, x = shared / "fixtures" / "pytorch" / name, np.array(case["input"])
    actual = output(path, lambda _: SMALL[name], key, x, top_level_key=top)
    np.testing.assert_allclose(actual, case["expected"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["integer.pt", "boolean.pt"])
def test_integers_and_bools(shared, expected, name):
    values = np.array(expected[f"pytorch/{name}"]["expected"])
    model = Chain({"buffer": bj.Param(np.zeros_like(values))})
    model = store.load(model, shared / "fixtures" / "pytorch" / name, rename=[("^", "parts.")])
    assert model.parts["buffer"].value.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("name", "parts"),
    [("model.bpk", network_a), ("mnist.pt", network_c), ("mnist.safetensors", network_c)],
)
def test_a_trained_classifier(shared, expected, key, name, parts):
    x = np.zeros((2, 1, 28, 28), np.float32)
    x[1, 0, 4:24, 13:15] = 1
    x[1] = (x[1] - 0.1307) / 0.3081
    case, actual = (
        expected[f"mnist/{name}"],
        output(shared / "fixtures" / "mnist" / name, parts, key, x),
    )
    np.testing.assert_allclose(actual, [case["zeros"], case["bar"]], atol=1e-4, rtol=0)


def test_a_json_record_of_burn_0_6(shared):
    path = shared / "fixtures" / "burn-records" / "model1.json"
    parts = {"conv2d1": conv(1, 8), "batchnormalization1": nn.BatchNormConfig(8)}
    parts |= {"linear1": nn.LinearConfig(288, 10), "batchnormalization2": nn.BatchNormConfig(10)}
    blank = jax.eval_shape(lambda key: chain(key, **parts), jax.random.key(0))
    item = json.loads(path.read_text())["item"]
    for id, array in store.load(blank, path, rename=[("^", "parts.")]).into_record().items():
        _, layer, name = id.split(".")
        stored = item[layer][name]["param"]
        np.testing.assert_array_equal(array, np.float32(stored["value"]).reshape(stored["shape"]))


def test_a_float16_messagepack_record_of_burn_0_17(shared, key):
    def cell(inputs):
        linears = {"weight_ih": nn.LinearConfig(inputs, 128), "weight_hh": nn.LinearConfig(32, 128)}
        widths = {"norm_x": 128, "norm_h": 32, "norm_c": 32}
        norms = {name: nn.LayerNormConfig(width) for name, width in widths.items()}
        return chain(key, **linears, **norms).parts

    def blank():
        stacks = {x: {"layers": [cell(1), cell(32)]} for x in ("stacked_lstm", "reverse_lstm")}
        return chain(key, **stacks, fc=nn.LinearConfig(64, 1))

    path = shared / "fixtures" / "burn-records" / "modern-lstm.mpk"
    model = store.load(jax.eval_shape(blank), path, rename=[("^", "parts.")])
    for id, array in model.into_record().items():
        stored = msgpack.unpackb(path.read_bytes())["item"]
        for name in [*id.split(".")[1:], "param"]:
            stored = stored[int(name) if name.isdigit() else name]
        expected = np.frombuffer(stored["bytes"], "<f2").reshape(stored["shape"])
        np.testing.assert_array_equal(array, np.float32(expected), strict=True)


def test_burns_own_burnpack_is_written_again_byte_for_byte(shared):
    content = (shared / "fixtures" / "mnist" / "model.bpk").read_bytes()
    assert b"".join(burnpack.encode(*burnpack.decode(io.BytesIO(content)))) == content


@pytest.mark.parametrize("name", ["model-v0.21.bin", "model-v0.8.bin"])
def test_bincode_is_explained(shared, name):
    with pytest.raises(bj.InputError, match=r"Burn bincode record.*\.bpk"):
        store.read(shared / "fixtures" / "mnist" / name)
