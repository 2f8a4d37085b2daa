"""Losses at their edges. The ordinary values are in test_torch_parity.py."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from burnjax import nn
from burnjax.testing.assertions import compiled
from tests.helpers import normal

BINARY, CTC, RNNT = nn.BinaryCrossEntropyLossConfig, nn.CTCLossConfig, nn.RNNTLossConfig


def arrays(*values):
    return [np.array(value) for value in values]


@pytest.mark.parametrize(
    "config",
    [
        nn.MseLossConfig(),
        nn.LpLossConfig(1),
        nn.HuberLossConfig(1),
        nn.SmoothL1LossConfig(),
        nn.KLDivLossConfig(),
        nn.PoissonNllLossConfig(),
        BINARY(),
    ],
    ids=lambda config: type(config).__name__,
)
def test_shapes_never_broadcast_and_reductions_are_checked(config):
    with pytest.raises(ValueError, match=r"shape \(4, 1\) and targets of shape \(4,\)"):
        config.init()(jnp.ones((4, 1)), jnp.ones(4))
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        jax.eval_shape(lambda: config.init()(jnp.ones(4), jnp.ones(4), reduction="Mean"))


@pytest.mark.parametrize(
    ("config", "inputs", "expected"),
    [
        (
            nn.CrossEntropyLossConfig(pad_tokens=[0]),
            ([[0.0, 1, 2], [4, 0, 0], [1, 0, 1]], [2, 0, 1]),
            1.1348,
        ),
        (nn.CrossEntropyLossConfig(pad_tokens=[0], logits=False), ([[0.5, 0.5]], [0]), 0),
        (nn.CrossEntropyLossConfig(logits=False), ([[0.0, 1.0]], [0]), 63 * math.log(2)),
        (BINARY(), ([0.0, 1.0, 0.0], [0, 1, 1]), 100 / 3),
        (BINARY(), ([1 + 2e-7], [1 + 2e-7]), 0),
        (BINARY(logits=True), ([-math.inf, math.inf, 200], [0, 1, 0]), 200 / 3),
        (BINARY(weights=[1, 3], smoothing=0.5), ([0.5, 0.5], [0, 1]), 2 * math.log(2)),
        (
            BINARY(smoothing=0.3),
            ([[0.2] * 3], [[0] * 3]),
            -0.1 * math.log(0.2) - 0.9 * math.log(0.8),
        ),
        (nn.KLDivLossConfig(), ([-math.inf, -1], [0, 1]), 0.5),
        (nn.KLDivLossConfig(log_target=True), ([-math.inf, -1], [-math.inf, 0]), 0.5),
        (nn.PoissonNllLossConfig(), ([-math.inf, 0], [0, 0]), 0.5),
        (nn.LpLossConfig(0.5), ([1.0, 5], [1, 1]), 1),
        (nn.CosineEmbeddingLossConfig(), ([[0.0, 0]], [[1.0, 0]], [1]), 1),
        (CTC(), ([[[-math.inf, 0]], [[0, 0]]], [[1]], [2], [1]), 0),
        (CTC(), ([[[0.0, 0]], [[math.nan, 0]]], [[1, -1]], [1], [1]), math.log(2)),
        (CTC(), ([[[0.0, 0]], [[0, 0]]], [[1, 1]], [2], [2]), math.inf),
        (nn.SoftMarginLossConfig(), ([-200.0, 200], [1, 1]), 100),
        (nn.TripletMarginLossConfig(), ([[1.0]], [[1.0]], [[1.0]]), 1),
        (nn.GaussianNLLLossConfig(eps=0.25), ([1.0], [0], 0.0), 2 - math.log(2)),
        (
            RNNT(),
            ([[[[0.0, 0], [math.nan, 0]], [[math.inf, 0]] * 2]], [[-1]], [1], [0]),
            math.log(2),
        ),
        (RNNT(), ([[[[0.0, -math.inf], [0, 0]]]], [[1]], [1], [1]), math.inf),
    ],
)
def test_an_edge_has_the_right_value_and_a_finite_gradient(config, inputs, expected):
    value, gradient = compiled(jax.value_and_grad(config.init()))(*arrays(*inputs))
    assert_allclose(value, expected, rtol=1e-5, atol=1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("config", "inputs", "message"),
    [
        (nn.CrossEntropyLossConfig(), ([[0.0, 1, 0]], [3]), "the label 3"),
        (nn.CrossEntropyLossConfig(logits=False), ([[0.0, 1, 0]], [-1]), "the label -1"),
        (nn.CrossEntropyLossConfig(logits=False), ([[-1.0, 2]], [0]), "set logits=True"),
        (BINARY(), ([1.5], [1]), "got 1.5 in output.*set logits=True"),
        (BINARY(logits=True), ([1.5], [-1]), "got -1.0 in targets"),
        (nn.KLDivLossConfig(), ([-1.0], [-1.0]), "set log_target=True"),
        (nn.PoissonNllLossConfig(), ([1.0], [-1]), "counts of at least 0"),
        (nn.CosineEmbeddingLossConfig(), ([[1.0]], [[1.0]], [0]), r"pass 2 \* targets - 1"),
        (CTC(), ([[[0.0, 0]]], [[0]], [1], [1]), "got 0 in targets"),
        (CTC(), ([[[0.0, 0]]], [[1]], [2], [1]), "got 2 in input_lengths"),
        (nn.HingeEmbeddingLossConfig(), ([1.0], [0]), r"pass 2 \* targets - 1"),
        (nn.SoftMarginLossConfig(), ([1.0], [0]), r"pass 2 \* targets - 1"),
        (nn.MarginRankingLossConfig(), ([1.0], [1.0], [0]), r"pass 2 \* targets - 1"),
        (nn.MultiMarginLossConfig(), ([[0.0, 1, 0]], [3]), "got 3 in targets"),
        (nn.GaussianNLLLossConfig(), ([1.0], [1.0], [-1.0]), r"pass exp\(var\)"),
        (RNNT(), ([[[[0.0, 0], [0, 0]]]], [[0]], [1], [1]), "got 0 in targets"),
        (RNNT(), ([[[[0.0, 0], [0, 0]]]], [[1]], [2], [1]), "got 2 in logit_lengths"),
    ],
)
def test_an_invalid_value_raises_or_gives_nan_under_jit(config, inputs, message):
    loss, inputs = config.init(), arrays(*inputs)
    for eager in (loss, jax.grad(loss)):
        with pytest.raises((ValueError, IndexError), match=message):
            eager(*inputs)
    assert np.isnan(compiled(loss)(*inputs))


def test_a_16_bit_mean_does_not_overflow_on_the_way():
    output = jnp.zeros(8, "float16").at[0].set(400)
    assert nn.MseLoss()(output, jnp.zeros(8)) == 20000


@pytest.mark.slow
def test_a_long_rnnt_loss_agrees_with_torchaudio_and_keeps_its_digits():
    torch = pytest.importorskip("torch", reason="Needs PyTorch. Install burnjax[torch].")
    audio = pytest.importorskip("torchaudio.functional", reason="torchaudio is the oracle here.")
    logits, targets = 3 * normal(3, 60, 21, 7), np.random.default_rng(0).integers(1, 7, (3, 20))
    labels = [np.int32(x) for x in (targets, [60, 9, 31], [13, 20, 1])]
    ours = compiled(jax.value_and_grad(RNNT().init()))
    loss, gradient = ours(logits, *labels)

    tensor = torch.tensor(logits, requires_grad=True)
    theirs = audio.rnnt_loss(tensor, *map(torch.tensor, labels), blank=0)
    theirs.backward()
    assert_allclose(loss, theirs.item(), rtol=1e-5)
    assert_allclose(gradient, tensor.grad, atol=1e-4)  # Its logs of 300 round by 3e-5 each.
    with jax.enable_x64(True):
        assert_allclose(gradient, ours(np.float64(logits), *labels)[1], atol=1e-5)
