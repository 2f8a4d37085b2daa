"""`burnjax export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from burnjax import nn, store
from burnjax._utils.files import write_atomically
from burnjax.core import InputError, Module, backend
from burnjax.run import run_dir
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.trained import load_run


def export(run: Path, formats: Sequence[str], out: Path | None) -> list[Path]:
    """Write a finished run's model in each format, and return the files."""
    trained = load_run(run)
    out, written = run_dir.create(out or run, ""), []
    for name in dict.fromkeys(formats):
        written.append(path := out / f"model.{name}")
        if name == "bpk":
            store.save(nn.remove_parametrizations(trained.model), path)
        else:
            write_atomically(path, _stablehlo(trained.model, trained.preprocessing))
    return written


def _stablehlo(model: Module, preprocessing: Preprocessing) -> bytes:
    @jax.jit
    def predict(inputs: jax.Array) -> Any:
        outputs = model(preprocessing.scaled(inputs))
        return preprocessing.task.unscale_outputs(outputs, preprocessing)

    if not preprocessing.input_shape:
        raise InputError("The shape of this run's inputs is not known. Export with --format bpk.")
    shape = (*jax.export.symbolic_shape("batch"), *preprocessing.input_shape)
    inputs = jax.ShapeDtypeStruct(shape, jnp.int32 if preprocessing.vocab_size else jnp.float32)
    with backend("reference"):  # Plain StableHLO, with nothing tuned to one platform.
        exported = jax.export.export(predict, platforms=("cpu", "cuda", "tpu"))(inputs)
    return bytes(exported.serialize())
