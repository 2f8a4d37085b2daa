"""The delta rule's loop gives the reference's results: on a GPU, or else in the interpreter."""

import functools
import json
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import burnjax as bj
from burnjax import ops
from burnjax.ops.backends.xla.cuda import card, verification
from burnjax.testing.assertions import assert_close, compiled, value_and_gradients
from tests.accelerators.triton.helpers import assert_as_the_reference, in_triton, names, on
from tests.ops.native.cases import delta_rule

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("sizes", [(2, 37, 1, 2, 20, 21), (1, 5, 2, 2, 3, 1)])
def test_both_passes(launches, sizes):
    ids = np.broadcast_to(np.arange(sizes[1]) // 23, sizes[:2])
    case = delta_rule(np.random.default_rng(0), *sizes, has_state=True, segment_ids=ids)
    assert_as_the_reference(case.function, *case.inputs)
    assert names(launches) == {"delta_rule_recurrence"}


def test_on_a_mesh_each_device_has_its_own_rows_and_heads(launches):
    if jax.device_count() < 4:
        pytest.skip("Needs four devices.")
    axes = ("data", "tensor")
    mesh = jax.make_mesh((2, 2), axes, (AxisType.Auto,) * 2, devices=jax.devices()[:4])
    function, inputs, _ = delta_rule(np.random.default_rng(0), 2, 20, 2, 4, 3, 3)
    sharded = jax.device_put(inputs, NamedSharding(mesh, P("data", None, "tensor")))
    with bj.backend(in_triton()):
        both = compiled(functools.partial(value_and_gradients, function)).lower(*sharded).compile()
    assert launches[-1]["first"].shape == (1, 2, 3, 3)
    assert not re.search("all-gather|all-to-all", both.as_text())
    expected = on("reference", function, *inputs)
    assert_close("The result", both(*sharded), expected, "the reference", 1e-5)


def test_both_passes_pass_the_check_on_first_use(launches, monkeypatch, tmp_path):
    monkeypatch.setattr(card, "find", lambda: card.Card(90, jax.devices()[0]))
    monkeypatch.setattr(verification, "folder", lambda: tmp_path)
    function, inputs, _ = delta_rule(np.random.default_rng(0), 1, 20, 1, 1, 3, 3)
    with bj.backend(in_triton()):
        jax.eval_shape(functools.partial(value_and_gradients, function), *inputs)
    assert [json.loads(x.read_text())["fault"] for x in tmp_path.glob("*.json")] == ["", ""]


@pytest.mark.release
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_it_fits_each_card(capability):
    from tests.accelerators.triton.test_compilation import assert_fits, both_passes

    shapes = [*[(2, 1000, 16, 128)] * 3, *[(2, 1000, 16)] * 2]
    inputs = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    assert_fits(
        capability,
        ["recurrence"] * 2,
        functools.partial(both_passes, ops.gated_delta_rule),
        *inputs,
    )
