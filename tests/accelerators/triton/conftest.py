from unittest import mock

import jax
import pytest

from burnjax.ops.backends.xla.cuda import card


@pytest.fixture
def launches(monkeypatch):
    """Runs the kernels on the GPU, or else in the interpreter, and lists each launch's options."""
    pytest.importorskip("triton", reason="Needs Triton, which the CUDA extras install.")
    if jax.default_backend() == "gpu":
        module = card.jax_triton()
    else:
        from tests.accelerators.triton import interpreter as module

        monkeypatch.setattr(card, "find", lambda: card.Card(90, None))
    found = []

    def triton_call(**options):
        found.append(options | {"name": options["name"].removeprefix("burnjax_")})
        return module.triton_call(**options)

    monkeypatch.setattr(card, "jax_triton", lambda: mock.Mock(triton_call=triton_call))
    return found
