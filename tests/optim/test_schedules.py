import jax
import numpy as np
import pytest

from burnjax import optim

LINEAR = optim.LinearLrSchedulerConfig(0.0, 0.4, 4)
HALVING = optim.ExponentialLrSchedulerConfig(0.8, 0.5)


@pytest.mark.parametrize(
    ("config", "rates"),
    [
        (optim.ConstantLrSchedulerConfig(0.3, warmup_steps=2), [0.1, 0.2, 0.3, 0.3, 0.3, 0.3]),
        (LINEAR, [0, 0.1, 0.2, 0.3, 0.4, 0.4]),
        (HALVING.replace(warmup_steps=1), [0.4, 0.8, 0.4, 0.2, 0.1, 0.05]),
        (optim.StepLrSchedulerConfig(1, 2), [1, 1, 0.1, 0.1, 0.01, 0.01]),
        (optim.CosineAnnealingLrSchedulerConfig(0.2, 3), [0.2, 0.15, 0.05, 0, 0, 0]),
        (
            optim.CosineAnnealingLrSchedulerConfig(0.2, 3, min_lr=0.1, warmup_steps=1),
            [0.1, 0.2, 0.175, 0.125, 0.1, 0.1],
        ),
        (
            optim.NoamLrSchedulerConfig(3, warmup_steps=4, model_size=9),
            [0.125, 0.25, 0.375, 0.5, 5**-0.5, 6**-0.5],
        ),
        (optim.ComposedLrSchedulerConfig([LINEAR, HALVING]), [0, 0.04, 0.04, 0.03, 0.02, 0.01]),
        (
            optim.ComposedLrSchedulerConfig(
                [optim.ComposedLrSchedulerConfig([LINEAR, LINEAR], reduction="sum"), HALVING],
                reduction="avg",
            ),
            [0.4, 0.3, 0.3, 0.35, 0.425, 0.4125],
        ),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_a_schedule_gives_its_rates(config, rates):
    assert type(config).from_json(config.to_json()) == config
    np.testing.assert_allclose(jax.jit(jax.vmap(config.init()))(np.arange(6)), rates, atol=1e-7)
    assert float(config.init()(1)) == pytest.approx(rates[1])


def test_a_slow_decay_is_not_rounded_away():
    schedule = optim.ExponentialLrSchedulerConfig(1, 1 - 1e-8).init()
    assert float(schedule(10**8)) == pytest.approx(np.exp(-1))


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ({"kind": "constnt", "lr": 1}, "Did you mean 'constant'"),
        ({"kind": "constant", "lrr": 1}, "Did you mean 'lr'"),
        ({"kind": "composed", "schedulers": [{"kind": "constant", "lr": -1}]}, "lr is -1"),
        ({"lr": 1}, "or a table with a kind"),
    ],
)
def test_a_fault_in_a_composed_schedule_is_named(member, message):
    with pytest.raises(ValueError, match=rf"(?s)schedulers\[1\].*{message}"):
        optim.ComposedLrSchedulerConfig([LINEAR, member])
