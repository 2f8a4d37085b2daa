"""Kernels, the dispatcher, and what a user may add to them."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import burnjax as bj
from burnjax import extend, nn, ops, testing
from burnjax.extend import kernels
from tests.helpers import assert_trees_close, drawn, normal
from tests.ops.xla.helpers import IN_JNP, choices

IMAGES, WEIGHT = normal(8, 32, 24, 24), normal(32, 32, 3, 3)
TINY = normal(2, 2, 4, 4)


def test_a_call_gets_an_algorithm_by_its_shapes_and_its_platform():
    assert choices(ops.conv2d, IMAGES, WEIGHT) == {
        "conv": "winograd_f4",
        "conv_grads": "winograd_f4",
    }
    on_a_gpu = choices(ops.conv2d, IMAGES, WEIGHT, platform="cuda")
    assert {*on_a_gpu.values()} == {"plain", "linear_transpose"}
    (choice,) = IN_JNP.explain(ops.conv2d, IMAGES, WEIGHT[..., :1, :1], platform="cpu")
    assert choice == ("conv", "im2col", ("float32[8, 24, 24, 32]", "float32[32, 32, 1, 1]"))


@pytest.mark.parametrize(
    ("options", "algorithm"),
    [
        ({"forbid": ["*native", "winograd*"]}, "im2col"),
        ({"forbid": ["*native", "winograd*", "im2col"]}, "plain"),
        ({"force": "winograd_f2"}, "winograd_f2"),
        (
            {"force": "depthwise", "forbid": "*native"},
            "winograd_f4",
        ),  # It does not support the call.
    ],
)
def test_an_algorithm_can_be_forced_or_forbidden(options, algorithm):
    backend = extend.XlaBackend(**options)
    assert choices(ops.conv2d, IMAGES, WEIGHT, backend=backend)["conv"] == algorithm


def test_the_native_kernels_come_first_on_a_cpu(native):
    def chosen(**options):
        return choices(ops.conv2d, IMAGES, WEIGHT, backend=extend.XlaBackend(**options))["conv"]

    assert (chosen(), chosen(forbid="winograd*")) == ("winograd_native", "direct_native")


def test_what_is_forbidden_does_not_run():
    def has_equal_outputs(backend):
        with bj.backend(bj.Autodiff(backend)):
            y = np.asarray(ops.conv2d(np.full_like(IMAGES, 0.3), WEIGHT + np.float32(0.1)))
        return (y[0, 0, :4, :4] == y[0, 0, 0, 0]).all()

    assert not has_equal_outputs(IN_JNP)  # Winograd rounds each output of a tile otherwise.
    assert has_equal_outputs(extend.XlaBackend(forbid=["*native", "winograd*"]))


def test_an_unknown_algorithm_or_platform_names_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'im2col'"):
        extend.XlaBackend(force="im2cl")
    with pytest.raises(ValueError, match="Did you mean 'cuda'"):
        extend.Algorithm(kernels.conv, "mine", print, platform="cud")


def test_a_subclass_adds_a_row_for_any_kernel():
    def doubled(backend, x, y):
        return 2 * (x @ y)

    class Mine(extend.XlaBackend):
        algorithms = (
            extend.Algorithm(kernels.matmul, "mine", doubled, "cpu", lambda x, y: len(x) == 1),
            *extend.XlaBackend.algorithms,
        )

    x = jax.device_put(np.ones((2, 1), np.float32), jax.devices("cpu")[0])
    with bj.backend(bj.Autodiff(Mine())):
        assert (ops.matmul(x[:1], x[:1]).item(), ops.matmul(x, x[:1]).max()) == (2, 1)


def test_a_subclass_keeps_the_tuned_kernels_and_its_own_are_not_bypassed():
    class Mine(extend.XlaBackend):
        def __init__(self, factor):
            self.factor = factor

        def conv_weight_grad(self, *args):
            return self.factor * super().conv_weight_grad(*args)

    found = choices(ops.conv2d, IMAGES, WEIGHT, backend=Mine(0))
    assert list(found) == ["conv", "conv_input_grad", "conv_weight_grad"]
    assert all(name.startswith("winograd") for name in found.values())
    with bj.backend(bj.Autodiff(Mine(0))):
        assert not jax.grad(lambda weight: ops.conv2d(TINY, weight).sum())(TINY[..., :1, :1]).any()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("mat_mul", "'matmul'"),
        ("conv2d", "'conv'"),
        ("window_maximum", "'window_max'"),
        ("relu", "See"),
    ],
)
@pytest.mark.parametrize("base", [bj.Backend, extend.XlaBackend])
def test_a_misspelt_kernel_gets_a_warning(base, name, advice):
    with pytest.warns(UserWarning, match=f"Mine.{name} is not a kernel.*{advice}") as caught:
        type("Mine", (base,), {name: lambda self: None})
    assert caught[0].filename == __file__


def test_a_helper_gets_none():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        type("Mine", (bj.Backend,), dict.fromkeys(["matmul", "_mat_mul", "load_library"], print))
    assert caught == []


def test_every_kernel_is_called_by_some_op(key):
    called = set()

    def noting(name):
        def method(self, *args, **options):
            called.add(name)
            return getattr(kernels, name).plain(self, *args, **options)

        return method

    def network(lstm, gru, experts, delta, x):
        y = ops.batch_norm(ops.conv2d(x, x[..., :1, :1]), x[0, :, 0, 0], x[1, :, 0, 0])[0]
        y = ops.avg_pool2d(ops.max_pool2d(ops.attention(y, y, y), 1), 1)
        y = ops.layer_norm(gru(lstm(ops.flatten(y, 1, 2))[0])[0], x[0, 0, 0])
        y = nn.quantize(nn.Linear(bj.Param(x[0, 0])))(y)
        y = nn.apply_lora(nn.Linear(bj.Param(x[0, 0])), 1, key=key)(y)
        y = delta(experts(y) + nn.quantize(experts)(y))
        return ops.linear_cross_entropy(y, x[0, 0], np.zeros((2, 8), int))

    backend = type("Noting", (bj.Backend,), {name: noting(name) for name in kernels.__all__})()
    with bj.backend(bj.Autodiff(backend)):
        layers = drawn(lambda: [x(4, 4, True).init(key) for x in (nn.LstmConfig, nn.GruConfig)])
        configs = nn.MixtureOfExpertsConfig(4, 4, n_experts=2), nn.GatedDeltaNetConfig(4, 1)
        layers += drawn(lambda: [config.init(key) for config in configs])
        jax.eval_shape(jax.grad(network, 4), *layers, TINY)
    # Only a tuned algorithm calls that one.
    assert called == set(kernels.__all__) - {"linear_logsumexp_with_grads", "softmax_weights"}


@pytest.mark.parametrize(
    "function",
    [
        ops.relu,
        lambda x: ops.mask_fill(x, x > 0, 1),
        lambda x: ops.dropout(jax.random.key(0), x, 0.5),
        lambda x: ops.max_pool2d(x, 2),
        lambda x: ops.avg_pool2d(x, 2),
        lambda x: ops.batch_norm(x, jnp.ones(2), jnp.ones(2)),
        lambda x: ops.linear(x, jnp.eye(4), jnp.ones(4)),
    ],
)
def test_the_reference_has_no_trick_for_a_layout_or_a_device(function):
    with bj.backend("reference"):
        program = str(jax.make_jaxpr(function)(TINY))
    assert not re.search("transpose|custom_jvp|custom_vjp|platform", program)


def test_an_elementwise_op_broadcasts_promotes_and_follows_the_backend():
    product = extend.elementwise_op(
        "product", lambda xp, x, y: x * y, lambda xp, d, x, y: (d * y, d * x)
    )
    testing.check_gradients(product, normal(3, 1), normal(2))
    half = jnp.ones(2, "bfloat16")
    gradients = jax.grad(lambda *xs: product(*xs).sum(), (0, 1))(half, jnp.float32(3))
    assert_trees_close(jax.tree.map(np.float32, gradients), (np.float32([3, 3]), np.float32(2)))
    assert [x.dtype.name for x in gradients] == ["bfloat16", "float32"]
    with bj.backend("reference"):
        assert jax.jvp(functools.partial(product, 3), (1.0,), (1.0,))[1] == 3


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda backend, _, dy: dy, "expected a tuple of 1"),
        (
            lambda backend, _, dy: (dy.astype("bfloat16"),),
            r"bfloat16\[\] for array 0, which is float32",
        ),
    ],
)
def test_a_rule_that_returns_the_wrong_thing_is_named(backward, message):
    op = extend.Primitive("mine", lambda backend, x: (x, None), backward)
    with pytest.raises(TypeError, match=f"rule of mine.*{message}"):
        jax.grad(op)(jnp.float32(1))
