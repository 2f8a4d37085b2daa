"""`burnjax inspect`, `convert` and `export`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from burnjax import store
from burnjax.core import InputError, Module, backend
from burnjax.core.files import write_atomically
from burnjax.core.records import Precision, in_precision
from burnjax.run import folder
from burnjax.run.config import RunConfig
from burnjax.run.inputs import Preprocessing
from burnjax.run.reading import read_tables
from burnjax.store.files import read_file, writer_for
from burnjax.store.formats.contents import Contents, reading
from burnjax.store.matching import selected


def inspect(path: Path) -> str:
    """Return a line for each tensor, and one of totals."""
    tensors, layout = read_file(path)
    names = [name if name.isprintable() else repr(name) for name in tensors]
    width = max(map(len, names), default=0)
    lines = [
        f"{name:{width}}  {array.dtype.name:8}  {list(array.shape)}"
        for name, array in zip(names, tensors.values(), strict=True)
    ]
    values, size = (sum(getattr(x, each) for x in tensors.values()) for each in ("size", "nbytes"))
    totals = f"{len(tensors):,} tensors, {values:,} values, {size:,} bytes"
    return "\n".join([*lines, f"{totals}; layout: {layout or 'not stated'}"])


def convert(source: Path, target: Path, precision: Precision, top_level_key: str | None) -> None:
    """Change the format. Names and layouts stay, since only a model can say how to change them."""
    write = writer_for(target)
    tensors, layout = read_file(source)
    try:
        tensors = selected(tensors, top_level_key, ())
        tensors = {name: in_precision(name, array, precision) for name, array in tensors.items()}
    except ValueError as error:
        raise InputError(f"Cannot convert {source}: {error}") from None
    if not tensors:
        raise InputError(f"{source} holds no tensors, so there is nothing to convert.")
    if target.exists() and target.samefile(source):
        raise InputError(f"{target} is the file to convert. Give the result another name.")
    write(target, Contents(tensors, layout))
    if target.suffix.lower() == ".bpk" and layout != "burn":
        print(
            f"{target} keeps the layout of {source} ({layout or 'not stated'}), but Burn expects "
            "its own. For Burn, store.load the file into a model, and store.save that.",
            file=sys.stderr,
        )


def export(run: Path, formats: Sequence[str], out: Path | None) -> list[Path]:
    """Write a finished run's model in each format, and return the files."""
    model, preprocessing = load_run(run)
    out, written = folder.create(out or run, ""), []
    for name in dict.fromkeys(formats):
        written.append(path := out / f"model.{name}")
        if name == "bpk":
            store.save(model, path)
        else:
            write_atomically(path, _stablehlo(model, preprocessing))
    return written


def load_run(run: Path) -> tuple[Module, Preprocessing]:
    status = folder.read_summary(run).get("status")
    if status != "finished":
        found = f"a run whose status is {status!r}" if status else "no run"
        raise InputError(f"{run} holds {found}, but expected a finished one from burnjax train.")
    with reading(run / folder.PREPROCESSING, "a run's preprocessing"):
        stored = json.loads((run / folder.PREPROCESSING).read_bytes())
        shape, classes = tuple(stored["input_shape"]), tuple(stored["classes"])
        preprocessing = Preprocessing(shape, classes, float(stored["mean"]), float(stored["std"]))
    tables = read_tables(run / folder.CONFIG) | {"backend": "xla"}  # The run's own may be absent.
    section = RunConfig.from_tables(tables, str(run / folder.CONFIG)).model
    config: Any = section.kind.from_dict(section.options)
    shapes = jax.eval_shape(config.init, jax.random.key(0))
    return store.load(shapes, run / folder.MODEL).valid(), preprocessing


def _stablehlo(model: Module, preprocessing: Preprocessing) -> bytes:
    @jax.jit
    def predict(inputs: jax.Array) -> Any:
        return model((inputs - preprocessing.mean) / preprocessing.std)

    shape = (*jax.export.symbolic_shape("batch"), *preprocessing.input_shape)
    with backend("reference"):  # Plain StableHLO, with nothing tuned to one platform.
        exported = jax.export.export(predict, platforms=("cpu", "cuda", "tpu"))(
            jax.ShapeDtypeStruct(shape, jnp.float32)
        )
    return bytes(exported.serialize())
