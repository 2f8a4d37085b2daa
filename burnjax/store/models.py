"""A module's record in a file, under Burn's tensor names and in Burn's layouts."""

from os import PathLike
from pathlib import Path
from typing import TypeVar

from burnjax.core import InputError, Module
from burnjax.core.records import Precision, Record
from burnjax.store.tensor_file import read_tensors, write_tensors

M = TypeVar("M", bound=Module)


def save(model: Module, path: str | PathLike[str], *, precision: Precision = "full") -> None:
    """Write the model's record as `.safetensors`. A failed save leaves the old file whole."""
    write_tensors(_checked(path), model.into_record(precision), {"layout": "burn"})


def load(model: M, path: str | PathLike[str]) -> M:
    """Return `model` with the values in a file that `save` wrote, all of them or none."""
    record, metadata = read_tensors(_checked(path))
    if metadata.get("layout") != "burn":
        raise InputError(
            f"{path} does not say how its weights are laid out, and a square one could be "
            "transposed. If they are in Burn's layout, use model.load_record(store.read(path))."
        )
    try:
        return model.load_record(record)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read(path: str | PathLike[str]) -> Record:
    """Return a file's tensors by name, as NumPy arrays."""
    return read_tensors(_checked(path))[0]


def _checked(path: str | PathLike[str]) -> Path:
    if Path(path).suffix.lower() != ".safetensors":
        raise InputError(f"Got the file {path}, but expected a name that ends in .safetensors.")
    return Path(path)
