"""`burnjax export`."""

import importlib.util
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from burnjax import nn, store
from burnjax._utils.files import move_with_companions, write_atomically
from burnjax._utils.logging import logger
from burnjax.core import InputError, Module, backend
from burnjax.core.devices import to_numpy
from burnjax.run import run_dir
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.pretrained import export_adapter, export_folder, export_gguf
from burnjax.run.tasks import task_of
from burnjax.run.tasks.embedding import Embedding
from burnjax.run.tasks.sequences import Generating
from burnjax.run.trained import Trained, load_run
from burnjax.train._internal import is_ready_model

_FOLDERS = {"hub": export_folder, "peft": export_adapter}
_TOLERANCE = 1e-3  # Of the largest output.
_EXAMPLE_LENGTH = 64  # A model's limit may be too long to run.


def export(
    run: Path, formats: Sequence[str], out: Path | None, dtype: str | None = None
) -> list[Path]:
    """Write a finished run's model in each format, and return the files."""
    if dtype is not None and "gguf" not in formats:
        raise InputError("--dtype needs --format gguf.")
    trained = load_run(run, to_save=set(formats) <= _FOLDERS.keys())
    for name in formats if out is None or out.resolve() == run.resolve() else ():
        run_dir.refuse_links([*run.glob(f"model.{name}*"), run / name, *run.glob(f"{name}/*")])
    out, written = run_dir.create(out or run, ""), []
    for name in dict.fromkeys(formats):
        path = out / f"model.{name}"
        if name in _FOLDERS:  # No folder may hold two of a run, a model and an adapter.
            is_shared = run_dir.holds_run(out) or _FOLDERS.keys() <= set(formats)
            _FOLDERS[name](run, trained, path := out / name if is_shared else out)
        elif name == "gguf":
            export_gguf(run, trained, path, dtype or "float32")
        elif name == "bpk":
            store.save(nn.remove_parametrizations(trained.model), path)
        elif name == "onnx":
            _write_onnx(trained, path)
        else:
            write_atomically(path, _stablehlo(trained))
        written.append(path)
    return written


class _InDataUnits(Module):
    """The model with the scaling of its inputs and of a regression's outputs."""

    model: Module
    scale: Callable[[Any], Any]
    unscale: Callable[[Any], Any]

    def forward(self, inputs: jax.Array) -> Any:
        return self.unscale(self.model(self.scale(inputs)))


def _deployed(trained: Trained) -> Module:
    preprocessing = trained.preprocessing
    if isinstance(task_of(preprocessing), Generating):
        raise InputError("This run's model is an encoder-decoder. Export it with --format hub.")
    if isinstance(task_of(preprocessing), Embedding):
        raise InputError("This run's model gives embeddings. Export it with --format hub.")
    if not preprocessing.input_shape:
        raise InputError("The shape of this run's inputs is not known. Export with --format bpk.")
    return _InDataUnits(
        trained.model,
        lambda inputs: preprocessing.scaled(inputs),
        lambda outputs: task_of(preprocessing).unscale_outputs(outputs),
    )


def _stablehlo(trained: Trained) -> bytes:
    model, preprocessing = _deployed(trained), trained.preprocessing
    shape: Sequence[Any] = (*jax.export.symbolic_shape("batch"), *preprocessing.input_shape)
    if preprocessing.variable_length:
        within_limit = [f"length <= {shape[1]}"]
        shape = tuple(jax.export.symbolic_shape("batch, length", constraints=within_limit))
    inputs = jax.ShapeDtypeStruct(shape, jnp.int32 if preprocessing.vocab_size else jnp.float32)
    predict = jax.jit(lambda inputs: model(inputs))
    with backend("reference"):  # Plain StableHLO, with nothing tuned to one platform.
        exported = jax.export.export(predict, platforms=("cpu", "cuda", "tpu"))(inputs)
    return bytes(exported.serialize())


def _write_onnx(trained: Trained, path: Path) -> None:
    try:
        from burnjax import onnx
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    model, preprocessing = _deployed(trained), trained.preprocessing
    example, dynamic = _made_up_inputs(preprocessing), {0: "batch"}
    if preprocessing.variable_length or (
        preprocessing.vocab_size and is_ready_model(trained.model)
    ):
        dynamic[1] = "length"
    metadata = {
        "classes": json.dumps(preprocessing.classes),
        "preprocessing": preprocessing.model_dump_json(),
    }
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Only a checked file is kept.
        onnx.export(model, Path(folder, path.name), example, dynamic=dynamic, metadata=metadata)
        _check_in_runtime(Path(folder, path.name), model, example)
        move_with_companions(Path(folder, path.name), path)


def _made_up_inputs(preprocessing: Preprocessing) -> NDArray[Any]:
    rng, shape = np.random.default_rng(0), (2, *preprocessing.input_shape)
    if preprocessing.variable_length:
        shape = (2, min(shape[1], _EXAMPLE_LENGTH))
    if preprocessing.vocab_size:
        return rng.integers(0, preprocessing.vocab_size, shape, np.int64)
    return np.asarray(preprocessing.unscaled(rng.standard_normal(shape)), np.float32)


def _check_in_runtime(path: Path, model: Module, inputs: NDArray[Any]) -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        logger.warning("The ONNX file is not checked. For that, run: pip install onnxruntime")
        return
    session = importlib.import_module("onnxruntime").InferenceSession(path)
    with jax.default_matmul_precision("highest"):
        expected = jax.tree.leaves(jax.jit(lambda model, x: model(x))(model, inputs))
    for found, wanted in zip(
        session.run(None, {"inputs": inputs}), map(to_numpy, expected), strict=True
    ):
        is_finite = np.isfinite(wanted)
        error = np.abs(found - wanted).max(initial=0, where=is_finite)
        if not error <= _TOLERANCE * np.abs(wanted).max(initial=1, where=is_finite):
            raise InputError(
                f"The ONNX file is not kept: in ONNX Runtime its output is {error:.2g} from the "
                "model's. Export with --format stablehlo."
            )
        logger.info("In ONNX Runtime, the output is within %.1g of the model's.", error)
