"""Mixed precision keeps in float32 whatever PyTorch's autocast does, on a CPU or on CUDA."""

import contextlib
import zlib

import jax
import pytest

from burnjax.ops.base.autocast import autocasting
from burnjax.train.mixed_precision import with_compute_dtype
from tests.helpers import drawn
from tests.nn.catalogue import build

torch = pytest.importorskip("torch", reason="PyTorch is the oracle here. Install burnjax[torch].")

from torch._subclasses import FakeTensorMode  # noqa: E402

from tests.nn.twins import SIMPLE, WITH_MANY_OPTIONS, Pick  # noqa: E402

TWINS = SIMPLE | WITH_MANY_OPTIONS


@contextlib.contextmanager
def their_autocast(device):
    """Fake tensors have shapes and dtypes only, and so need no GPU."""
    with FakeTensorMode() if device == "cuda" else contextlib.nullcontext(), torch.device(device):
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, torch.bfloat16)
        try:
            yield
        finally:
            torch.set_autocast_enabled(device, False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", TWINS)
def test_a_layer_is_in_float32_wherever_pytorchs_is(name, dtype, device, key):
    def twin():
        return TWINS[name](Pick([zlib.crc32(name.encode()), 0]))

    config, inputs, _, ours = twin()
    layer = drawn(lambda: build(config, key))

    def run():
        with autocasting():
            arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs]
            return ours(with_compute_dtype(layer, "bfloat16").valid(), *arrays)

    found = [y.dtype.name for y in jax.tree.leaves(jax.eval_shape(run))]
    with their_autocast(device):
        weights = {id: torch.tensor(x) for id, x in layer.into_record().items()}
        tensors = [
            torch.tensor(x, dtype=getattr(torch, dtype) if x.dtype.kind == "f" else None)
            for x in inputs
        ]
        expected = [y.dtype for y in jax.tree.leaves(twin().theirs(weights, *tensors))]
    assert all(
        x == "float32" for x, y in zip(found, expected, strict=True) if y == torch.float32
    ), (found, expected)
