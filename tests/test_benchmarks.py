"""The benchmark itself checks that its contenders agree. This keeps it from rotting unseen."""

import pytest

from benchmarks import measuring, workloads
from benchmarks.contenders import in_burnjax, in_flax
from tests.helpers import drawn


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "error"), [("float32", 1.001), ("bfloat16", 1.03)])
def test_flax_trains_the_same_model_and_another_would_be_noticed(key, precision, error):
    workload = workloads.gpt(batch=2, tokens=4, vocabulary=5, width=4)
    model = drawn(lambda: workload.init(key))
    model = model.map(lambda id, x: {"gamma": x**0, "beta": x * 0}.get(id.split(".")[-1], x))
    runners = {"burnjax": in_burnjax, "flax": in_flax}
    runners = {
        name: each.start(model, workload.batch(), precision) for name, each in runners.items()
    }
    results = {name: {"losses": [run.step(), run.step()]} for name, run in runners.items()}
    measuring.check_same_losses(results, precision)
    results["flax"]["losses"][0] *= error
    with pytest.raises(AssertionError, match="flax is another model"):
        measuring.check_same_losses(results, precision)


def test_operations_are_counted_through_loops(key):
    workload = workloads.lstm(batch=2, steps=3, width=4)
    operations = measuring.nominal_operations(
        drawn(lambda: workload.init(key)), workload.batch()[0]
    )
    assert operations == 3 * 2 * (2 * 3 * 2 * (8 * 16) + 2 * 4 * 10)
