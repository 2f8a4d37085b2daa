import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import burnjax as bj
from burnjax import nn
from tests.helpers import assert_trees_equal, normal


@pytest.mark.parametrize(
    "config",
    [
        nn.LinearConfig(2, 3, initializer=nn.Normal(0.0, 0.1)),
        nn.Conv2dConfig((2, 4), (3, 1), padding=(1, (0, 2)), groups=2),
        nn.BatchNormConfig(3, momentum=0.5),
        nn.DropoutConfig(0.5),
        nn.MaxPool2dConfig((2, 2), strides=(1, 1), padding="same"),
        nn.AvgPool2dConfig((2, 2), count_include_pad=False),
        nn.AdaptiveAvgPool2dConfig((1, 1)),
        nn.CrossEntropyLossConfig(pad_tokens=[0], weights=[1.0, 2.0]),
    ],
    ids=lambda config: type(config).__name__,
)
def test_a_config_round_trips_through_json(config):
    assert type(config).from_json(config.to_json()) == config


def test_records_have_burns_names_and_layouts(key):
    def shapes(layer):
        return {id: array.shape for id, array in layer.into_record().items()}

    assert shapes(nn.LinearConfig(2, 3).init(key)) == {"weight": (2, 3), "bias": (3,)}
    conv = nn.Conv2dConfig((4, 6), (3, 1), groups=2, bias=False).init(key)
    assert shapes(conv) == {"weight": (6, 2, 3, 1)}
    norm = nn.BatchNormConfig(2).init()
    assert list(shapes(norm)) == ["gamma", "beta", "running_mean", "running_var"]


@pytest.mark.parametrize(
    ("initializer", "mean", "std"),
    [
        (nn.LinearConfig(1, 1).initializer, 0, 1 / math.sqrt(3 * 90)),
        (nn.KaimingNormal(2.0), 0, 2 / math.sqrt(90)),
        (nn.KaimingUniform(1.0, fan_out_only=True), 0, 1 / math.sqrt(900)),
        (nn.XavierUniform(1.0), 0, math.sqrt(2 / 990)),
        (nn.XavierNormal(3.0), 0, 3 * math.sqrt(2 / 990)),
        (nn.Uniform(1.0, 3.0), 2, 2 / math.sqrt(12)),
        (nn.Normal(1.0, 2.0), 1, 2),
        (nn.Constant(0.5), 0.5, 0),
        (nn.Ones(), 1, 0),
        (nn.Zeros(), 0, 0),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_initializers_draw_at_the_right_scale(key, initializer, mean, std):
    layer = nn.Conv2dConfig((20, 200), (3, 3), groups=2, initializer=initializer).init(key)
    assert_allclose(layer.weight.value.std(), std, rtol=0.02)
    assert_allclose(layer.weight.value.mean(), mean, atol=std / 30)
    assert_allclose(layer.bias.value.std(), std, rtol=0.2)


@pytest.mark.parametrize("size", [(7, 8), (1, 5)])
@pytest.mark.parametrize(("stride", "dilation"), [((1, 1), (2, 3)), ((2, 3), (1, 2))])
def test_same_padding_respects_stride_and_dilation(key, size, stride, dilation):
    options = {"stride": stride, "dilation": dilation, "padding": "same", "bias": False}
    layer, x = nn.Conv2dConfig((1, 2), (2, 3), **options).init(key), normal(1, 1, *size)
    expected = jax.lax.conv_general_dilated(x, layer.weight.value, stride, "SAME", None, dilation)
    assert_allclose(layer(x), expected, atol=1e-6, strict=True)


def test_pools_pass_on_their_options():
    x = jnp.array([[[[2.0, 6, 10]]]])
    average = nn.AvgPool2dConfig((1, 2), strides=1, padding="same", count_include_pad=False)
    assert average.init()(x).ravel().tolist() == [4, 8, 10]
    assert nn.MaxPool2dConfig((1, 2), ceil_mode=True).init()(x).ravel().tolist() == [6, 10]
    assert nn.AdaptiveAvgPool2dConfig(1).init()(x).ravel().tolist() == [6]


def test_the_loss_passes_on_its_options():
    loss = nn.CrossEntropyLossConfig(pad_tokens=[-1], weights=[1.0, 3.0], smoothing=0.5).init()
    losses = loss(jnp.zeros((3, 2)), jnp.array([0, 1, -1]), reduction="none")
    assert_allclose(losses, np.log(2) * np.array([1.5, 2.5, 0]), rtol=1e-6)


class TestBatchNorm:
    layer = nn.BatchNormConfig(1).init()

    def test_running_statistics_take_the_biased_variance_of_real_rows(self):
        _, layer = self.layer.apply(jnp.array([[1.0], [5], [99]]), rows=jnp.arange(3) < 2)
        assert_allclose([layer.running_mean.value, layer.running_var.value], [[0.3], [1.3]], 1e-6)
        assert_allclose(layer.valid()(jnp.array([[1.3]])), 1 / np.sqrt(1.3 + 1e-5), 1e-6)

    def test_a_batch_of_padding_changes_nothing(self):
        assert_trees_equal(
            self.layer.apply(jnp.ones((2, 1)), rows=jnp.zeros(2, bool))[1], self.layer
        )

    @pytest.mark.parametrize("pattern", ["*", "running_*", "[gb]*"])
    def test_a_frozen_layer_uses_and_keeps_its_statistics(self, pattern):
        frozen, x = self.layer.no_grad(pattern), normal(4, 1)
        assert_trees_equal(frozen.apply(x), (self.layer.valid()(x), frozen))

    def test_the_inference_rule_matches_the_reference(self):
        x = normal(4, 3, 2, 2)
        layer = nn.BatchNormConfig(3).init().apply(3 * x + 1)[1].valid()

        def gradients():
            def loss(params, x):
                return jnp.sin(layer.with_params(params)(x)).sum()

            return jax.tree.leaves(jax.grad(loss, (0, 1))(layer.params(), x))

        with bj.backend("reference"):
            expected = gradients()
        for ours, theirs in zip(gradients(), expected, strict=True):
            assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv2dConfig((3, 4), 3, groups=2), r"should divide both of \(3, 4\)"),
        (lambda: nn.Conv2dConfig((3, 4), 3, padding="full"), "'valid', 'same', one int"),
        (lambda: nn.Conv2dConfig((3, 4), 3, padding=(1, 1, 1, 1)), "one entry a spatial dim"),
        (lambda: nn.DropoutConfig(1.5), "prob is 1.5"),
        (lambda: nn.Uniform(2.0, 1.0), "at most max"),
    ],
)
def test_an_impossible_config_is_refused(make, message):
    with pytest.raises(bj.InputError, match=message):
        make()
