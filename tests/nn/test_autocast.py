"""Mixed precision keeps in float32 whatever PyTorch's autocast does, on a CPU or on CUDA."""

import contextlib
import re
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
# Fake tensors cannot run what depends on values. CUDA's autocast refuses BCE on probabilities.
CPU_ONLY = ("recurrent", "ctc", "rnnt", "gaussian_nll", "transformer", "binary_cross_entropy")
CASES = [
    (name, device)
    for name in TWINS
    for device in ("cpu", "cuda")
    if device == "cpu" or not name.startswith(CPU_ONLY)
]


@contextlib.contextmanager
def their_autocast(device):
    """Fake tensors have shapes and dtypes only, and so need no GPU."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with fake if device == "cuda" else contextlib.nullcontext(), torch.device(device):
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, torch.bfloat16)
        try:
            yield
        finally:
            torch.set_autocast_enabled(device, False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "device"), CASES)
def test_a_layer_is_in_float32_wherever_pytorchs_is(name, device, key, monkeypatch):
    # The twins are written for float64, which autocast leaves alone.
    monkeypatch.setattr(torch.nn.Module, "double", lambda module: module)
    monkeypatch.setattr(torch.Tensor, "double", lambda tensor: tensor)

    def twin():
        return TWINS[name](Pick([zlib.crc32(name.encode()), 0]))

    config, inputs, _, ours = twin()
    layer = drawn(lambda: build(config, key))

    def our_dtypes(dtype):
        arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs]
        cast = with_compute_dtype(layer, "bfloat16").valid()
        with autocasting():
            return [y.dtype for y in jax.tree.leaves(jax.eval_shape(lambda: ours(cast, *arrays)))]

    def their_dtypes(dtype):
        with their_autocast(device):
            weights = {id: torch.tensor(x.tolist()) for id, x in layer.into_record().items()}
            tensors = [torch.tensor(x.tolist()) for x in inputs]
            tensors = [x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in tensors]
            try:
                return [y.dtype for y in jax.tree.leaves(twin().theirs(weights, *tensors))]
            except RuntimeError as error:
                if not re.search(
                    "a primitive descriptor|not implemented for 'BFloat16'", str(error)
                ):
                    raise
                pytest.skip("PyTorch cannot run this layer in bfloat16 on this CPU.")

    for dtype in ("float32", "bfloat16"):
        pairs = zip(our_dtypes(dtype), their_dtypes(dtype), strict=True)
        assert {x.name for x, theirs in pairs if theirs == torch.float32} <= {"float32"}, dtype
