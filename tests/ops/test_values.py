"""Small inputs with known results, above all those on which frameworks have gone wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import burnjax as bj
from burnjax import ops
from tests.helpers import BACKENDS, assert_trees_close, normal


@pytest.fixture(autouse=True, params=BACKENDS)
def backend(request):
    with bj.backend(request.param):
        yield


def gradient(function, x):
    return jax.grad(lambda x: function(x).sum())(jnp.asarray(x, float))


def image(*rows):
    return jnp.array([[rows]], float)


def test_relu_has_no_gradient_at_zero_and_passes_nan():
    assert gradient(ops.relu, [-1, 0, 1]).tolist() == [0, 0, 1]
    assert np.isnan(ops.relu(jnp.nan))


def test_gelu_is_exact_and_saturates():
    assert_allclose(ops.gelu([1.0, -1.0]), [0.8413447, -0.1586553], rtol=1e-6)
    assert_allclose(ops.gelu([-1e30, 1e30]), [0, 1e30], rtol=1e-6)
    for op in (ops.gelu, ops.gelu_approximate):
        assert gradient(op, [-1e30, 0, 1e30]).tolist() == [0, 0.5, 1]


def test_conv2d_cross_correlates():
    y = ops.conv2d(image([1, 2, 3], [4, 5, 6]), image([1, 0], [0, -2]), jnp.array([0.5]))
    assert y.tolist() == [[[[-8.5, -9.5]]]]


def test_padding_that_is_not_counted():
    def pool(x):
        return ops.avg_pool2d(x, (1, 2), 1, (0, (0, 1)), count_include_pad=False)

    assert pool(image([2, 6, 10])).ravel().tolist() == [4, 8, 10]
    assert gradient(pool, image([2, 6, 10])).ravel().tolist() == [0.5, 1, 1.5]


def test_ceil_mode_drops_a_last_window_that_starts_beyond_the_input():
    x, options = np.float32([[[1, 2, 3, 4, 5]]]), {"stride": 2, "padding": 1, "ceil_mode": True}
    assert ops.max_pool1d(x, 2, **options).ravel().tolist() == [1, 3, 5]
    assert ops.max_pool1d_with_indices(x, 2, **options)[1].ravel().tolist() == [0, 2, 4]
    assert ops.avg_pool1d(x, 2, **options).ravel().tolist() == [0.5, 2.5, 4.5]
    assert ops.max_pool1d(x[..., :4], 1, 2, ceil_mode=True).ravel().tolist() == [1, 3]
    assert ops.max_pool1d(x[..., :4], 3, **options).ravel().tolist() == [2, 4, 4]


def test_the_overhang_of_ceil_mode_is_never_counted():
    assert ops.avg_pool2d(image([2, 6, 10]), (1, 2), ceil_mode=True).ravel().tolist() == [4, 10]


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_tie_in_a_max_pool_goes_to_the_first_in_row_major_order(dilation):
    x = jnp.zeros((1, 1, 3, 3)).at[..., 0, dilation].set(5).at[..., dilation, 0].set(5)
    dx = gradient(lambda x: ops.max_pool2d(x, 2, 3, dilation=dilation), x)
    assert np.argwhere(dx[0, 0]).tolist() == [[0, dilation]]


def test_a_nan_reaches_its_own_window_and_no_other():
    x = image([1, jnp.nan, 3, 4, 5, 6, 7])
    assert np.isnan(ops.max_pool2d(x, (1, 2))).ravel().tolist() == [True, False, False]
    assert np.isnan(ops.adaptive_avg_pool2d(x, (1, 3))).ravel().tolist() == [True, False, False]


def test_adaptive_bins_overlap():
    assert ops.adaptive_avg_pool2d(image([0, 3, 6, 9, 12]), (1, 2)).ravel().tolist() == [3, 9]


def test_batch_norm_keeps_its_digits_under_a_large_offset():
    x = normal(64, 2, 8, 8) + np.float32(1e4)
    _, _, variance = ops.batch_norm(x, jnp.ones(2), jnp.zeros(2))
    assert_allclose(variance, x.astype(np.float64).var((0, 2, 3)), rtol=1e-4)


def test_batch_norm_leaves_out_padded_rows_whatever_they_hold():
    x, gamma, beta = normal(3, 2, 4), jnp.ones(2), jnp.zeros(2)
    padded = np.concatenate([x, np.full((2, 2, 4), np.nan, np.float32)])
    y, *statistics = ops.batch_norm(padded, gamma, beta, rows=np.arange(5) < 3)
    assert_trees_close((y[:3], *statistics), ops.batch_norm(x, gamma, beta))


def test_sums_of_half_floats_do_not_overflow():
    x = jnp.full((4, 1, 64, 64), 100, jnp.float16)
    assert ops.mean(x) == ops.adaptive_avg_pool2d(x, 1).max() == 100
    assert ops.batch_norm(x, jnp.ones(1, x.dtype), jnp.zeros(1, x.dtype))[1] == 100


@pytest.mark.parametrize(
    ("values", "mean"), [([1, 2], 1), ([-1, -2], -1), ([-3, 3, 1], 0), ([2**31 - 1] * 3, 2**31 - 1)]
)
def test_the_mean_of_integers_truncates_and_does_not_overflow(values, mean):
    assert ops.mean(jnp.array(values)) == mean


def test_reshape_infers_and_copies():
    assert ops.reshape(jnp.ones((2, 3, 4)), (0, -1, 2)).shape == (2, 6, 2)
    assert ops.flatten(jnp.ones((0, 3, 4)), 1).shape == (0, 12)


class TestCrossEntropy:
    logits = jnp.array([[0.0, 1, 2], [4, 0, 0], [1, 0, 1]])

    def test_padded_targets_count_nowhere(self):
        def loss(logits, targets=(2, 0, 1)):
            return ops.cross_entropy(logits, jnp.array(targets), pad_tokens=(0,))

        spoilt = self.logits.at[1].set(jnp.nan)
        assert_allclose(loss(spoilt), 1.1348, atol=1e-4)
        assert gradient(loss, spoilt)[1].tolist() == [0, 0, 0]
        assert loss(self.logits, (0, 0, 0)) == 0

    def test_an_impossible_class_costs_nothing_unless_it_is_the_target(self):
        logits = jnp.array([1, -jnp.inf, 3])
        assert_allclose(ops.cross_entropy(logits, 2), 0.126928, rtol=1e-5)
        dlogits = gradient(lambda logits: ops.cross_entropy(logits, 2), logits)
        assert_allclose(dlogits, [0.119203, 0, -0.119203], rtol=1e-5)
        assert ops.cross_entropy(logits, 1) == jnp.inf

    @pytest.mark.parametrize("label", [3, -1])
    def test_a_label_out_of_range_raises_or_gives_nan(self, label):
        targets = jnp.array([0, label, 1])
        with pytest.raises(IndexError, match=f"label {label},"):
            ops.cross_entropy(self.logits, targets)
        assert np.isnan(jax.jit(ops.cross_entropy)(self.logits, targets))

    def test_a_pad_token_does_not_wrap_into_the_labels(self):
        targets = np.array([156], np.uint8)  # -100 as a byte.
        assert ops.cross_entropy(jnp.zeros((1, 200)), targets, pad_tokens=(-100,)) > 5


class TestDropout:
    @staticmethod
    def mask(seed, prob=0.5, shape=(512, 512)):
        return np.asarray(ops.dropout(jax.random.key(seed), jnp.ones(shape), prob)) != 0

    @pytest.mark.parametrize("prob", [0.01, 0.3, 0.9])
    def test_drops_the_right_share_and_scales_the_rest(self, key, prob):
        y = np.asarray(ops.dropout(key, jnp.ones(2**18), prob))
        assert abs((y == 0).mean() - prob) < 4 * np.sqrt(prob * (1 - prob) / y.size)
        assert_allclose(y[y != 0], 1 / (1 - prob), rtol=1e-6)

    def test_masks_are_uncorrelated_at_every_shift(self):
        first, second = (np.fft.rfft(self.mask(seed).ravel() * 2.0 - 1) for seed in (0, 1))
        for other in (first, second):
            correlation = np.fft.irfft(first * other.conj()) / 512  # In standard deviations.
            assert np.abs(correlation[other is first :]).max() < 5.5

    def test_added_rows_leave_the_mask_alone(self):
        assert (self.mask(0, shape=(7, 2, 3, 3))[:4] == self.mask(0, shape=(4, 2, 3, 3))).all()
