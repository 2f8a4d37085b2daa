"""A pretrained model's forward pass in burnjax, and its export in ONNX Runtime."""

import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks.contenders.repeated import Repeated
from burnjax import models, onnx


def _size(outputs: object) -> float:
    return float(np.linalg.norm(outputs))


def jitted(name: str, inputs: np.ndarray) -> Repeated:
    """As `run.load` predicts."""
    model, forward = models.from_pretrained(name).valid(), jax.jit(lambda model, x: model(x))
    return Repeated(lambda: _size(forward(model, inputs)))


def in_onnx_runtime(name: str, inputs: np.ndarray) -> Repeated:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        onnx.export(models.from_pretrained(name), path := Path(folder, "model.onnx"), inputs)
        session = onnxruntime.InferenceSession(path)
    feeds = {session.get_inputs()[0].name: inputs}
    return Repeated(lambda: _size(session.run(None, feeds)[0]))
