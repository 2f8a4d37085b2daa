"""Frozen weights, which checkpoints leave out. Each holds their checksum instead.

They are written once, beside the checkpoints, so that a resume may start from a new model. The base
of a LoRA run is not: it is large, and its user has it already.
"""

import dataclasses
import functools
from pathlib import Path
from typing import TypeVar

import numpy as np

from burnjax.core import InputError, Module
from burnjax.core.devices import to_numpy
from burnjax.core.records import shaped_as_stored
from burnjax.nn._internal import advice_on_base, has_lora, has_mixed_bits
from burnjax.store._internal import LazyTensor, read_tensors, write_tensors
from burnjax.train.batches.checksums import checksum_of_arrays
from burnjax.train.checkpoint.format import Checkpoint, frozen_weights
from burnjax.train.distributed import DeviceMesh

M = TypeVar("M", bound=Module)

_FILE = "frozen.safetensors"


def frozen_checksum(model: Module, mesh: DeviceMesh) -> int | None:
    weights = frozen_weights(model)
    return checksum_of_arrays(map(mesh.to_host, weights.values())) if weights else None


def with_stored_bits(model: M, folder: Path) -> M:
    """Make room for frozen weights that were stored in 4 bits, where `model` has 8."""
    if not has_mixed_bits(model) or not (folder / _FILE).exists():
        return model
    stored = read_tensors(folder / _FILE, maps=True)[0]
    return shaped_as_stored(model, {name.partition("/")[2]: x for name, x in stored.items()})


def with_frozen_weights(
    found: Checkpoint, model: Module, folder: Path, mesh: DeviceMesh
) -> Checkpoint:
    """Return a checkpoint that holds the run's frozen weights, unless `model` has them."""
    wanted = found.position.frozen_checksum
    if wanted is None or wanted == frozen_checksum(model, mesh):
        return found
    stored = read_tensors(folder / _FILE, maps=True)[0] if (folder / _FILE).exists() else {}
    if checksum_of_arrays(stored[x] for x in frozen_weights(model) if x in stored) != wanted:
        raise InputError(
            f"Cannot resume {folder.parent}: the model's frozen weights are not those that the run "
            "began with. Start from the same base model, in the same revision, dtype and "
            f"quantization.{advice_on_base(model)}"
        )
    return dataclasses.replace(found, arrays=found.arrays | stored)


def write_frozen_weights(model: Module, folder: Path, mesh: DeviceMesh, is_new_run: bool) -> None:
    """Every process calls this."""
    if not frozen_weights(model) or has_lora(model):
        return
    if not mesh.from_first(np.array(is_new_run or not (folder / _FILE).exists())):
        return
    weights = {
        name: LazyTensor(x.shape, x.dtype, functools.partial(to_numpy, x))
        for name, x in frozen_weights(model).items()
    }
    if mesh.is_first:
        folder.mkdir(exist_ok=True)
    write_tensors(folder / _FILE if mesh.is_first else None, weights, {})
