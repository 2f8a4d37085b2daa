import jax.numpy as jnp
import pytest

from burnjax.run.config.run_config import RunConfig
from burnjax.run.config.schema import KINDS
from burnjax.run.preprocessing import Preprocessing


def config(**tables):
    return RunConfig.from_tables(
        {"data": {"kind": "digits"}, "model": {"kind": "mlp"}, **tables}, ""
    )


def first_updates(run, params):
    optimizer = run.optimizer.build(run.schedule.init(run.optimizer.lr, 1))
    return optimizer.update(params, optimizer.init(params), params)[0]


@pytest.mark.parametrize("kind", KINDS["optimizer"])
def test_each_optimizer_descends_and_survives_being_written_out(kind):
    run = config(optimizer={"kind": kind, "weight_decay": 0.1, "groups": [{"pattern": ["bias"]}]})
    updates = first_updates(run, {"weight": jnp.ones((2, 2)), "bias": jnp.ones(2)})
    assert all((update < 0).all() for update in updates.values())
    written = run.resolved(Preprocessing("classification", input_shape=(1,), classes=("a", "b")))
    assert RunConfig.from_tables(written, "").optimizer == run.optimizer


def test_groups_have_their_own_rate_and_decay_but_share_the_clipping():
    groups = [{"pattern": "a", "lr": 2}, {"pattern": "b", "weight_decay": 0}]
    clipping = {"kind": "global_norm", "threshold": 1}
    table = {"kind": "sgd", "lr": 1, "weight_decay": 1, "gradient_clipping": clipping}
    run = config(optimizer=table | {"groups": groups})
    updates = first_updates(run, dict.fromkeys("abcd", jnp.ones(())))
    assert updates == {"a": -3, "b": -0.5, "c": -1.5, "d": -1.5}


@pytest.mark.parametrize(
    ("table", "last"),
    [
        ({"kind": "constant"}, 1),
        ({"kind": "cosine", "min_lr": 0.2}, 0.2),
        ({"kind": "linear"}, 0),
        ({"kind": "exponential", "gamma": 0.5}, 0.5**8),
        ({"kind": "step", "step_size": 4}, 0.01),
        ({"kind": "noam"}, (2 / 11) ** 0.5),
    ],
)
def test_each_schedule_climbs_to_the_rate_and_falls_from_it(table, last):
    schedule = config(optimizer={"lr": 1}, schedule=table | {"warmup_fraction": 0.2}).schedule.init(
        1.0, 10
    )
    rates = [float(schedule(step)) for step in range(11)]
    assert rates[0] < rates[1]
    assert (max(rates), rates[-1]) == pytest.approx((1, last), abs=1e-6)
