import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import burnjax as bj
from burnjax import nn
from tests.helpers import assert_trees_equal, drawn, normal
from tests.nn.catalogue import build


def test_records_have_burns_names_and_layouts(key):
    def shapes(layer):
        return {id: array.shape for id, array in layer.into_record().items()}

    assert shapes(nn.LinearConfig(2, 3).init(key)) == {"weight": (2, 3), "bias": (3,)}
    conv = nn.Conv2dConfig((4, 6), (3, 1), groups=2, bias=False).init(key)
    assert shapes(conv) == {"weight": (6, 2, 3, 1)}
    norm = nn.BatchNormConfig(2).init()
    assert list(shapes(norm)) == ["gamma", "beta", "running_mean", "running_var"]
    two_way = list(shapes(drawn(lambda: nn.BiLstmConfig(2, 3, False).init(key))))
    gates = ["input_gate", "forget_gate", "output_gate", "cell_gate"]
    assert two_way == [
        f"{way}.{gate}.{side}_transform.weight"
        for way in ("forward", "reverse")
        for gate in gates
        for side in ("input", "hidden")
    ]


@pytest.mark.parametrize("channels", [(2, 3), (1, 9)])
def test_orthogonal_weights_have_orthogonal_rows_or_columns(key, channels):
    layer = nn.Conv1dConfig(*channels, 2, initializer=nn.Orthogonal(2)).init(key)
    weight = np.reshape(layer.weight.value, (channels[1], -1))
    assert_allclose(np.linalg.svd(weight).S, 2, rtol=1e-5)
    assert not layer.bias.value.any()


def test_a_transposed_convolution_starts_at_pytorchs_scale(key):
    weight = nn.ConvTranspose1dConfig((100, 8), 2).init(key).weight.value
    assert_allclose(abs(weight).max(), 1 / math.sqrt(8 * 2), rtol=0.01)


def test_noise_is_added_in_training_only(key):
    layer, x = nn.GaussianNoiseConfig(0.5).init(), jnp.ones(4096)
    noisy, _ = layer.apply(x, key=key)
    assert_allclose([noisy.mean(), noisy.std()], [1, 0.5], atol=0.03)
    assert layer.valid()(x) is x


def test_rrelu_draws_a_slope_for_each_negative_value_in_training(key):
    layer, x = nn.RReluConfig().init(), np.float32([[-2], [3]]).repeat(4096, 1)

    def slopes(x):
        y, backward = jax.vjp(lambda x: layer.apply(x, key=key)[0], x)
        return y / x, *backward(jnp.ones_like(y))

    (negative, positive), gradient = jax.jit(slopes)(x)
    assert_allclose(gradient, [negative, np.ones(4096)], rtol=1e-6)
    assert_allclose(positive, 1, rtol=1e-6)
    assert_allclose(np.quantile(negative, [0, 0.5, 1]), [1 / 8, 11 / 48, 1 / 3], atol=0.005)


def test_layers_that_pytorch_lacks_or_places_otherwise(key):
    layer, x = drawn(lambda: nn.SwiGluConfig(3, 2).init(key)), normal(4, 3)
    inner, outer = (x @ weight for weight in layer.into_record().values())
    assert_allclose(layer(x), inner / (1 + np.exp(-inner)) * outer, rtol=1e-5)
    assert nn.Shrink(1, 0.25)(jnp.array([-2.0, 1, 3])).tolist() == [-1.75, 0, 2.75]
    response = nn.LocalResponseNormConfig(2, alpha=2, beta=1).init()
    assert_allclose(response(jnp.array([[1.0, 2]])), [[1 / 6, 2 / 5]], rtol=1e-6)


def test_a_sequential_takes_layers_one_by_one_or_in_a_list():
    norm = nn.RmsNormConfig(1).init()
    for chain in (nn.Sequential(jnp.negative, norm), nn.Sequential([jnp.negative, norm])):
        assert list(chain.params()) == ["layers.1.gamma"]
        assert_allclose(chain(jnp.array([5.0])), [-1], rtol=1e-5)
    with pytest.raises(TypeError, match="as layer 1, but expected a module"):
        nn.Sequential(norm, nn.ReluConfig())


@pytest.mark.parametrize(
    ("config", "shape", "message"),
    [
        (nn.Conv2dConfig((3, 4), 1), (2, 8, 8, 3), r"Channels come first: try jnp.moveaxis"),
        (nn.Conv1dConfig(3, 4, 1), (2, 8, 3), "Channels come first"),
        (nn.ConvTranspose3dConfig((3, 4), 1), (2, 2, 2, 2, 3), "Channels come first"),
        (nn.Conv2dConfig((3, 4), 1, padding="same"), (3, 8, 8), r"\(batch, channels, height"),
        (nn.BatchNormConfig(3), (2, 8, 8, 3), "Channels come first"),
        (nn.GroupNormConfig(1, 3, affine=False), (2, 8, 8, 3), "Channels come first"),
        (nn.InstanceNormConfig(3), (2, 8, 8, 3), "Channels come first"),
        (nn.InstanceNormConfig(3), (2, 3), "several values a channel"),
        (nn.LayerNormConfig(3), (2, 3, 8), r"expected \(..., 3\)"),
        (nn.LinearConfig(3, 2), (2, 4), "Flatten the input"),
        (nn.LstmConfig(3, 2, True), (2, 3, 8), "Features come last"),
        (nn.BiGruConfig(3, 2, True, batch_first=False), (8, 3), r"\(steps, batch, 3\). Add"),
        (nn.MultiHeadAttentionConfig(4, 2), (2, 3, 5), r"query of shape \(2, 3, 5\)"),
        (nn.TransformerEncoderConfig(4, 4, 2, 1), (3, 4), r"x\[None\]"),
        (nn.PositionalEncodingConfig(4, max_sequence_size=2), (1, 3, 4), "has room for 2"),
        (nn.Interpolate1dConfig(scale_factor=0.1), (1, 1, 4), "leaves nothing"),
        (nn.PixelShuffleConfig(2), (1, 6, 2, 2), "a multiple of 4 channels"),
        (nn.PixelUnshuffleConfig(2), (1, 1, 4, 3), "multiples of downscale_factor=2"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_input_is_explained(key, config, shape, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: build(config, key).valid()(x), normal(*shape))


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


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 0]),
        ({"p": 1}, [7, 0]),
        ({"ceil_mode": True}, [5, 0, 12]),
        ({"stride": 1, "ceil_mode": True}, [5, 4, 0, 12]),
        ({"stride": 5, "ceil_mode": True}, [5]),
    ],
)
def test_an_lp_pool_gives_each_windows_norm(options, expected):
    x, pool = jnp.array([[[3.0, -4, 0, 0, 12]]]), nn.LpPool1dConfig(2, **options).init()
    np.testing.assert_allclose(pool(x).ravel(), expected, 1e-6)


@pytest.mark.parametrize(("p", "slopes"), [(2, [0.6, -0.8]), (0.5, [2.1547005, -1.8660254])])
def test_an_lp_pool_has_no_gradient_in_a_window_of_zeros(p, slopes):
    pool = nn.LpPool2dConfig((1, 2), p=p).init()
    grads = jax.grad(lambda x: pool(x).sum())(jnp.array([[[[3.0, -4, 0, 0]]]]))
    np.testing.assert_allclose(grads.ravel(), [*slopes, 0, 0], 1e-5)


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
        (lambda: nn.Conv2dConfig((3, 4), 3, padding="full"), "also take 'valid' and 'same'"),
        (lambda: nn.Conv2dConfig((3, 4), 3, padding=(1, 1, 1, 1)), "one entry a spatial dim"),
        (lambda: nn.DeformConv2dConfig((6, 4), 3, offset_groups=4), "Try offset_groups=3"),
        (lambda: nn.DeformConv2dConfig((6, 4), 3, weight_groups=3), "should divide both"),
        (lambda: nn.RReluConfig(lower=0.5), "at most upper"),
        (lambda: nn.DropoutConfig(1.5), "prob is 1.5"),
        (lambda: nn.Uniform(2.0, 1.0), "at most max"),
        (lambda: nn.MultiHeadAttentionConfig(10, 4), "Try n_heads=5 or d_model=12"),
        (lambda: nn.TransformerDecoderConfig(10, 8, 3, 1), "should divide d_model, which is 10"),
        (lambda: nn.CrossAttentionConfig(4, 4, 4, 3, 2), "should divide n_heads, which is 4"),
        (lambda: nn.GroupNormConfig(4, 6), "Try num_groups=3 or num_channels=8"),
        (lambda: nn.RotaryEncodingConfig(8, 3), "d_model is 3, but it should be a multiple of 2"),
        (lambda: nn.Interpolate2dConfig(), "exactly one should be set"),
        (lambda: nn.PositionWiseFeedForwardConfig(2, 2, activation="gleu"), "Did you mean 'gelu'"),
        (lambda: nn.RnnConfig(2, 2, True, hidden_activation=nn.Relu()), "expected a config"),
        (lambda: nn.LinearConfig(2, 2, initializer="normal"), "mean is required"),
    ],
)
def test_an_impossible_config_is_refused(make, message):
    with pytest.raises(bj.InputError, match=message):
        make()
