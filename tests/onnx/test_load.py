import pickle

import jax
import numpy as np
import onnx
import optax
import pytest

import burnjax as bj
from burnjax import nn, store, train
from tests.helpers import assert_trees_equal, normal
from tests.onnx.support import assert_same, in_runtime, write

NETWORK = """
network (float[batch, 2, 4, 4] images) => (float[batch, 3] logits) {
    larger = Resize <mode = "linear"> (images, , scales)
    normal = BatchNormalization(larger, gamma, beta, mean, variance)
    rows = Shape <end = 1> (normal)
    shape = Concat <axis = 0> (rows, rest)
    flat = Reshape(normal, shape)
    cut = Slice(flat, one, end, one)
    scaled = Div(cut, divisor)
    scores = Gemm <transB = 1> (scaled, matrix, bias)
    logits = Add(scores, mask)
}"""


@pytest.fixture
def network(path):
    vectors = {
        name: 1 + normal(2, seed=len(name)) ** 2 for name in ("gamma", "beta", "mean", "variance")
    }
    floats = {"scales": [1, 1, 2, 1], "divisor": 8, "mask": [0, 0, -np.inf]}
    return write(
        path,
        NETWORK,
        **vectors,
        **{name: np.array(x, np.float32) for name, x in floats.items()},
        **{name: np.array([x]) for name, x in {"rest": -1, "one": 1, "end": 2**63 - 1}.items()},
        matrix=normal(3, 63),
        bias=normal(3),
    )


def test_shapes_stay_static_and_only_weights_are_params(network):
    model, images = bj.onnx.load(network), normal(5, 2, 4, 4)
    assert_same(
        jax.jit(lambda model, x: model(images=x))(model, images), in_runtime(network, images)
    )
    assert {*model.params()} == {f"weights.{x}" for x in ("gamma", "beta", "matrix.weight", "bias")}
    assert {*model.into_record()} - {*model.params()} == {"weights.mean", "weights.variance"}
    again = pickle.loads(pickle.dumps(bj.onnx.load(network)))
    assert jax.tree.structure(again) == jax.tree.structure(model)  # So jit compiles it once.


def test_its_gradients_match_finite_differences(network):
    model, images = bj.onnx.load(network), normal(2, 2, 4, 4)
    params, slope = model.params(), jax.tree.map(lambda x: normal(*x.shape), model.params())

    @jax.jit
    def along(step):
        moved = jax.tree.map(lambda x, dx: x + step * dx, params, slope)
        return model.with_params(moved)(images)[:, :2].sum()

    np.testing.assert_allclose(jax.grad(along)(0.0), (along(0.01) - along(-0.01)) / 0.02, 1e-3)


@pytest.mark.slow
def test_it_takes_lora_trains_saves_and_goes_out_again(network, key, tmp_path):
    model = nn.apply_lora(nn.quantize(bj.onnx.load(network)), 2, key=key)
    batch = normal(8, 2, 4, 4), np.arange(8) % 2
    learner = train.Learner(train.classification, optax.adam(0.1), epochs=60)
    tuned = learner.fit(model, [batch]).model
    before, after = (train.classification(x, batch).loss.mean() for x in (model, tuned))
    assert after < before / 4
    store.save(tuned, tmp_path / "tuned.safetensors")
    assert_trees_equal(store.load(model, tmp_path / "tuned.safetensors").params(), tuned.params())
    bj.onnx.export(tuned, tmp_path / "tuned.onnx", batch[0], dynamic={})
    assert_same(in_runtime(tmp_path / "tuned.onnx", batch[0]), tuned(batch[0]))


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ([normal(1, 2, 4, 5)], {}, r"float32\[1, 2, 4, 5\], but .* float32\[batch, 2, 4, 4\]"),
        ([np.zeros((1, 2, 4, 4), np.uint8)], {}, "'images' is uint8"),
        ([], {"image": normal(1, 2, 4, 4)}, r"\['image'\] by name, but expected \(images: "),
    ],
)
def test_inputs_are_checked(network, inputs, named, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bj.onnx.load(network)(*inputs, **named)


def graph(body):
    return f"g (float[2, 2] x) => (float[2, 2] y) {{ {body} }}"


RECURSIVE = f"""<ir_version: 10, opset_import: ["" : 20, "own" : 1]> {graph("y = own.f(x)")}
<domain: "own", opset_import: ["" : 20, "own" : 1]> f (a) => (b) {{ b = own.f(a) }}"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            graph("z = Unique(x) y = com.microsoft.Gelu(z)"),
            "uses Unique, com.microsoft.Gelu, which",
        ),
        (graph("y = Relu <leak = 1> (x)"), "Relu node 'y', the attribute leak is not"),
        (graph('y = Gelu <approximate = "fast"> (x)'), "approximate='fast' is not supported"),
        (graph("y = Add(x)"), "do not fit the op"),
        (graph("z = Relu(y) y = Add(x, z)"), "'y' is read before .* has a cycle"),
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", "the dtype STRING is not"),
        (
            f'<ir_version: 10, opset_import: ["" : 999]> {graph("y = Relu(x)")}',
            "opset 999 is newer",
        ),
        (RECURSIVE, "functions cannot be inlined"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(path, text, message):
    with pytest.raises(bj.InputError, match=f"Cannot import .*model.onnx: .*{message}"):
        bj.onnx.load(write(path, text))


def test_an_older_opset_keeps_its_meaning(path):
    text = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }"
    write(path, '<ir_version: 6, opset_import: ["" : 11]>' + text)
    assert_same(bj.onnx.load(path)(normal(2, 3, 4)), in_runtime(path, normal(2, 3, 4)))


def test_a_linear_resize_of_opset_10_does_not_take_half_pixels(path):
    text = (
        'g (float[1, 1, 1, 4] x) => (float[1, 1, 1, 8] y) { y = Resize <mode = "linear"> (x, s) }'
    )
    write(path, '<ir_version: 5, opset_import: ["" : 10]>' + text, s=np.float32([1, 1, 1, 2]))
    y = bj.onnx.load(path)(np.float32([[[[0, 10, 20, 30]]]]))
    assert y.ravel().tolist() == [0, 5, 10, 15, 20, 25, 30, 30]


def test_int64_arithmetic_is_true_without_x64(path, tmp_path):
    text = """g (int64[n] a) => (int64[n] square, float[n] y) {
        square = Mul(a, a)
        at = Mod(square, count)
        y = Gather(table, at)
    }"""
    model = bj.onnx.load(write(path, text, count=np.array(7), table=normal(7)))
    a = np.array([100000, 3])
    bj.onnx.export(model, again := tmp_path / "again.onnx", a)
    for square, y in (model(a), jax.jit(lambda a: model(a))(a), in_runtime(again, a)):
        assert (square.tolist(), y.tolist()) == ([10**10, 9], normal(7)[[4, 2]].tolist())
    grads = jax.jit(jax.grad(lambda params: model.with_params(params)(a)[1].sum()))(model.params())
    assert grads["weights.table"].tolist() == [0, 0, 1, 0, 1, 0, 0]


def test_doubles_are_true_or_refused_without_x64(path):
    text = "g (double[1] a, double[1] b) => (double[1] y) { y = Sub(a, b) }"
    model, a, b = bj.onnx.load(write(path, text)), np.array([1700000001.0]), np.array([1.7e9])
    assert model(a, b).tolist() == [1]
    with pytest.raises(bj.InputError, match=r"'a' is float32.* JAX_ENABLE_X64"):
        jax.jit(lambda *xs: model(*xs))(a, b)
    with jax.enable_x64(True):
        assert jax.jit(lambda *xs: model(*xs))(a, b).tolist() == [1]
    with pytest.raises(bj.InputError, match=r"weight 'b' is float64.* JAX_ENABLE_X64"):
        bj.onnx.load(write(path, text.replace(", double[1] b", ""), b=np.array([0.1])))
    text = "g (double[1] a) => (float[1] y) { y = Cast <to = 1> (a) }"
    assert jax.jit(lambda x: bj.onnx.load(write(path, text))(x))(np.array([0.5])) == 0.5


@pytest.mark.parametrize(
    "node",
    [
        "Gather(x, at)",
        "GatherElements(x, at)",
        "GatherND(x, at)",
        "ScatterElements(x, at, at)",
        "ScatterND(x, at, one)",
    ],
)
def test_an_index_out_of_range_raises(path, node):
    text = f"g (int64[3] x, int64[1] at) => (int64[n] y) {{ y = {node} }}"
    model, x = bj.onnx.load(write(path, text, one=np.array(1))), np.arange(3)
    assert model(x, [-3]).ravel().tolist() == in_runtime(path, x, [-3])[0].ravel().tolist()
    for index in (3, -4, 2**32 + 1):
        with pytest.raises(IndexError, match=f"node 'y'.* index {index}, but expected -3 to 2"):
            model(x, [index])


def test_quantization_rounds_ties_as_a_true_division_does(path):
    text = "g (float[n] x) => (uint8[n] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    model, x = bj.onnx.load(write(path, text)), np.float32([0, 2, -3, -2.5, 1.34, 0.5])
    for run in (model, jax.jit(lambda x: model(x))):
        assert run(x)[0].tolist() == [153, 255, 0, 26, 221, 179]
    scale = np.float32(0.37)
    text = "g (float[n] x) => (uint8[n] y) { y = QuantizeLinear(x, s) }"
    model, x = (
        bj.onnx.load(write(path, text, s=np.array(scale))),
        np.float32(np.arange(0.5, 255)) * scale,
    )
    assert jax.jit(lambda x: model(x))(x).tolist() == np.round(x / scale).tolist()


def test_a_data_dependent_shape_works_only_outside_jit(path):
    model = bj.onnx.load(write(path, "g (float[3] x) => (int64[1, n] y) { y = NonZero(x) }"))
    assert model(np.array([0.0, 2.0, 3.0])).tolist() == [[1, 2]]
    with pytest.raises(bj.InputError, match=r"NonZero node 'y'.* data-dependent shape"):
        jax.jit(lambda x: model(x))(normal(3))


def test_a_loop_that_ends_by_its_values(path):
    text = """g (float x) => (float y) {
        most = Constant <value_int = 9223372036854775807> ()
        yes = Equal(x, x)
        y = Loop(most, yes, x) <body = b (int64 at, bool on, float old) => (bool go, float new) {
            new = Add(old, x)
            top = Constant <value_float = 9.0> ()
            go = Less(new, top)
        }>
    }"""
    model = bj.onnx.load(write(path, text))
    assert model(2.0) == jax.jit(lambda x: model(x))(2.0) == 10


def test_a_file_cut_anywhere_is_refused(network):
    content = network.read_bytes()
    for size in range(0, len(content), 7):
        network.write_bytes(content[:size])
        with pytest.raises(bj.InputError, match="truncated"):
            bj.onnx.load(network)


@pytest.mark.parametrize(
    "location", ["../weights", "{outside}", "link", "linked/weights", "missing", "short"]
)
def test_external_data_must_be_whole_and_in_the_folder(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    (outside := tmp_path / "weights").write_bytes(bytes(16))
    (folder / "link").symlink_to(outside)
    (folder / "linked").symlink_to(tmp_path)
    (folder / "short").write_bytes(bytes(8))
    model = onnx.load(path := write(folder / "m.onnx", graph("y = Add(x, w)"), w=normal(2, 2)))
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location.format(outside=outside)
    )
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(bj.InputError, match=r"external data|'w' is damaged"):
        bj.onnx.load(path)


def test_ops_that_find_a_maximum_jit_without_64_bit_types(path):
    graph = """g (float[1, 1, 4] x) => (int64[1, 1] at, float[1, 1, 4] hot, int64[1, 1, 2] cells) {
        at = ArgMin<axis = -1, keepdims = 0>(x)
        hot = Hardmax(x)
        top, cells = MaxPool<kernel_shape = [2], strides = [2]>(x)
    }"""
    x = np.float32([[[2, 5, 1, 0]]])
    found = jax.jit(lambda model, x: model(x))(bj.onnx.load(write(path, graph)), x)
    assert_same(found, in_runtime(path, x))
