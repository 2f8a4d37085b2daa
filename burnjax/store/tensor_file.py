"""Safetensors files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from burnjax.core import InputError
from burnjax.core.files import write_atomically
from burnjax.core.records import Record

FORMAT_VERSION = 1
_VERSION_KEY = "burnjax_format"


def write_tensors(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    # safetensors writes a non-contiguous array wrongly, and raises nothing.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    marks = {"producer": "burnjax", _VERSION_KEY: str(FORMAT_VERSION)}
    write_atomically(path, safetensors.numpy.save(contiguous, {**marks, **metadata}))


def read_tensors(path: Path) -> tuple[Record, dict[str, str]]:
    """Return the tensors and the metadata."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get(_VERSION_KEY, str(FORMAT_VERSION))
            if version != str(FORMAT_VERSION):
                raise InputError(
                    f"{path} has format version {version}, but this burnjax reads version "
                    f"{FORMAT_VERSION}. Upgrade burnjax."
                )
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path} as a safetensors file: {error}") from None
