import math

import pytest

import burnjax as bj
from burnjax import ops, testing
from examples import (
    contrastive,
    custom_backend,
    custom_op,
    dqn,
    functional_loop,
    lstm_forecast,
    pinn,
    regression,
    vae,
    wgan,
)
from tests.helpers import normal


def test_the_functional_loop_learns():
    assert functional_loop.main(epochs=5) > 0.93


def test_the_regression_learns():
    assert regression.main(steps=400) > 0.98


@pytest.mark.slow
def test_the_forecaster_beats_repeating_the_last_value():
    assert lstm_forecast.main(steps=200) < 0.1


@pytest.mark.slow
def test_the_wgan_finds_the_ring():
    from_the_ring, off_centre = wgan.main(steps=600)
    assert from_the_ring < 0.2  # Points from a normal of the ring's variance are 0.39 away.
    assert off_centre < 0.3  # One point of the ring would be 1 away.


@pytest.mark.slow
def test_the_contrastive_encoder_brings_each_digit_together_without_labels():
    untrained, trained = contrastive.main(epochs=30)
    assert untrained < 0.7
    assert trained > 0.83


@pytest.mark.slow
def test_the_pinn_solves_the_heat_equation():
    assert pinn.main(epochs=25) < 0.02  # A rod that never cools would be off by 0.61.


@pytest.mark.slow
def test_the_vae_beats_independent_pixels():
    scores = vae.main(epochs=15)
    assert scores["loss"] < 22  # Each pixel's own frequency gives 24.7.
    assert scores["kl"] > 2
    assert scores["loss"] == pytest.approx(scores["reconstruction"] + scores["kl"])


@pytest.mark.slow
def test_the_dqn_agent_catches_the_ball():
    assert dqn.main() > 0.85  # One in seven by chance.


def test_the_custom_op_has_the_right_rule():
    assert custom_op.main() == pytest.approx(1 + math.sin(2), rel=1e-6)


def test_the_custom_backend_is_differentiable_and_more_exact():
    assert custom_backend.main() == 2
    with bj.backend(custom_backend.BACKEND):
        testing.check_gradients(ops.linear, normal(2, 3, 4), normal(4, 5), normal(5))
