import jax.numpy as jnp
import numpy as np
import pytest

import burnjax as bj
from burnjax import nn
from tests.helpers import assert_trees_equal, make_tied


class Kinds(bj.Module):
    weight: bj.Param
    count: bj.State
    mask: bj.Param
    constant: object = None


def kinds(weight=0.1, count=7):
    return Kinds(bj.Param([weight]), bj.State([count]), bj.Param([True]), jnp.ones(1))


@pytest.mark.parametrize(
    ("precision", "dtypes"),
    [
        ("full", ["float32", "int32", "bool"]),
        ("half", ["float16", "int16", "bool"]),
        ("double", ["float64", "int64", "bool"]),
    ],
)
def test_precision_sets_the_record_and_not_the_module(precision, dtypes):
    record = kinds(0.5).into_record(precision)
    assert list(record) == ["weight", "count", "mask"]
    assert [array.dtype for array in record.values()] == dtypes
    assert_trees_equal(kinds(0.0, 0).load_record(record), kinds(0.5))


@pytest.mark.parametrize("module", [kinds(weight=1e5), kinds(count=70_000)])
def test_half_precision_refuses_to_overflow(module):
    with pytest.raises(ValueError, match="does not fit"):
        module.into_record("half")


def test_loading_keeps_dtypes_and_frozen_flags():
    target = kinds(0.0).map(lambda id, x: x.astype("bfloat16") if id == "weight" else x).no_grad()
    loaded = target.load_record(kinds(0.5).into_record())
    assert (loaded.weight.value.dtype, loaded.weight.value[0]) == ("bfloat16", 0.5)
    assert loaded.params() == {}


def test_a_loaded_module_shares_no_memory_with_the_record():
    record = kinds(0.5).into_record()
    loaded = kinds().load_record(record)
    record["weight"][0] = 9
    assert loaded.weight.value[0] == 0.5


def test_wrong_shapes_are_all_named(key):
    with pytest.raises(bj.InputError) as raised:
        nn.LinearConfig(2, 3).init(key).load_record(nn.LinearConfig(2, 1).init(key).into_record())
    assert "'weight' has shape (2, 1), but the module's is (2, 3)" in str(raised.value)
    assert "'bias' has shape (1,), but the module's is (3,)" in str(raised.value)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"cuont": np.array([1])}, "(?s)'count' is missing. Is it 'cuont'.*'cuont' is unexp"),
        ({"count": np.array([2**40 + 5])}, "does not fit int32"),
        ({"count": np.array([1.5])}, "is float64"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(entry, message):
    with pytest.raises(bj.InputError, match=message):
        kinds().load_record({"weight": np.zeros(1), "mask": np.array([True]), **entry})


def test_a_tie_loads_from_any_of_its_names_if_they_agree():
    assert list(make_tied().into_record()) == ["embedding"]
    assert make_tied().load_record({"head.weight": np.eye(2)}).embedding.value[0, 1] == 0
    with pytest.raises(bj.InputError, match="differ, but the module ties them"):
        make_tied().load_record({"embedding": np.eye(2), "head.weight": np.ones((2, 2))})
