import numpy as np
import pytest

import burnjax as bj
from burnjax import ops
from burnjax.core.dtypes import resolve_dtype


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_64_bit_dtype_needs_x64(dtype):
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        resolve_dtype(dtype)


@pytest.mark.parametrize("entry", [bj.Param, bj.State, ops.relu])
@pytest.mark.parametrize("values", [np.array([2**40 + 5]), [2**40 + 5], np.array([1e300])])
def test_host_data_that_does_not_fit_is_refused(entry, values):
    with pytest.raises(ValueError, match=r"does not fit .*JAX_ENABLE_X64"):
        entry(values)


def test_host_data_that_fits_is_narrowed():
    assert bj.Param(np.array([5], np.int64)).value.dtype == "int32"
    assert bj.Param(np.array([0.1, np.inf])).value.dtype == "float32"


def test_x64_keeps_64_bits(x64):
    assert bj.Param(np.array([2**40 + 5])).value.tolist() == [2**40 + 5]
    assert resolve_dtype("float64") == np.float64


@pytest.mark.parametrize("content", ["text", bj.Param(1.0), np.array([1j])], ids=repr)
def test_a_box_holds_floats_ints_or_bools(content):
    with pytest.raises(TypeError, match="expected"):
        bj.Param(content)
