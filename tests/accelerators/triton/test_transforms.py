"""Where the Triton kernels run, where jnp stands in for them, and that both give the same."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import burnjax as bj
from burnjax import models, ops, train
from burnjax.ops._internal import quantized_linear
from burnjax.testing.assertions import assert_close, compiled, value_and_gradients
from tests.accelerators.triton.helpers import assert_as_the_reference, in_triton, on
from tests.helpers import normal

pytestmark = pytest.mark.slow

X = normal(1, 2, 9, 4)


def attend(x):
    return ops.attention(x, jnp.sin(x), x, is_causal=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.vmap(attend)(jnp.stack([x, -x])),
        jax.grad(lambda x: jnp.sin(attend(x)).sum()),  # The comparison differentiates it again.
        lambda x: jax.lax.scan(lambda x, _: (jax.checkpoint(attend)(x), None), x, length=2)[0],
    ],
    ids=["vmap", "second derivative", "scan and checkpoint"],
)
def test_they_compose_with_transforms(launches, function):
    assert_as_the_reference(function, X)


def test_forward_mode_and_an_export_take_jnp(launches):
    with bj.backend(bj.Backend()):
        expected = jax.jvp(attend, [X], [-X])
    with bj.backend(in_triton().inner):
        assert_close("The result", jax.jvp(attend, [X], [-X]), expected, "the reference", 1e-5)
        assert "custom_call" not in jax.export.export(jax.jit(attend))(X).mlir_module()


def biased(query, kv, bias, softcap):
    options = {"softcap": softcap, "dropout": 0.2, "dropout_key": jax.random.key(0)}
    return ops.attention(query, kv, -kv, None, bias, is_causal=True, **options)


def loss(hidden, weight):
    return ops.linear_cross_entropy(hidden, weight, np.arange(8))


def product(x, scale):
    return quantized_linear(x, (99 * normal(6, 2, 16)).astype(np.int8), scale)


BY_HEAD = P("data", "tensor")
# The function, the shape and the spec of each input, and what one device's kernel gets.
CALLS = {
    "attention": (
        biased,
        [
            ((4, 4, 9, 4), BY_HEAD),
            ((4, 2, 9, 4), BY_HEAD),
            ((1, 4, 9, 9), P(None, "tensor")),
            ((), P()),
        ],
        ("query", (2, 9, 2, 4)),
    ),
    "one key head": (
        biased,
        [((2, 4, 9, 4), BY_HEAD), ((2, 1, 9, 4), P("data")), ((9, 9), P()), ((), P())],
        ("query", (1, 9, 2, 4)),
    ),
    # A vocabulary that the tensor axis divides would be split, and get the jnp algorithm.
    "loss": (loss, [((8, 5), P(("data", "tensor"))), ((5, 21), P())], ("logits", (2, 128))),
    "quantized": (product, [((4, 32), P("data")), ((6, 2), P("tensor"))], ("data", (3, 2, 16))),
}


@pytest.mark.parametrize("call", CALLS)
def test_on_a_mesh_each_device_has_its_own_rows_and_heads(launches, call):
    if jax.device_count() < 4:
        pytest.skip("Needs four devices.")
    function, layout, (argument, shape) = CALLS[call]
    mesh = jax.make_mesh(
        (2, 2), ("data", "tensor"), (AxisType.Auto,) * 2, devices=jax.devices()[:4]
    )
    inputs = [normal(*shape) if shape else np.float32(2) for shape, _ in layout]
    sharded = jax.device_put(inputs, [NamedSharding(mesh, spec) for _, spec in layout])
    with bj.backend(in_triton()):
        program = (
            compiled(functools.partial(value_and_gradients, function)).lower(*sharded).compile()
        )
    assert launches[-1][argument].shape == shape
    assert re.search("callback|triton_kernel_call", program.as_text())
    assert call == "quantized" or not re.search("all-gather|all-to-all", program.as_text())
    expected = on("reference", function, *inputs)
    assert_close("The result", program(*sharded), expected, "the reference", 1e-5)


@pytest.mark.parametrize("options", [{}, {"sharding": "fsdp", "activation_checkpointing": True}])
def test_a_learner_on_two_devices_trains_as_it_does_in_jnp(launches, key, options):
    if jax.device_count() < 2:
        pytest.skip("Needs two devices.")
    model = models.GptConfig(vocab_size=20, d_model=8, n_heads=2, n_layers=1).init(key)
    batches, results = [np.arange(40).reshape(4, 10) * 7 % 20], []
    for backend in (in_triton(None), "reference"):
        with bj.backend(backend):
            learner = train.Learner(train.language_modelling, optax.sgd(1), devices=2, **options)
            results.append(learner.fit(model, batches).model.params())
    assert_close("A weight", *results, "the reference", 1e-5)
    lowered = {x["name"]: len(x.get("query", x.get("logits"))) for x in launches}
    assert lowered["attention_key_value_grads"] == 2  # Of the 4 rows.
    assert lowered["cross_entropy_softmax_weights"] == 2 * 9
