"""Checkpoints: the training state as a safetensors file, with the position in its metadata."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax

from burnjax.core import InputError
from burnjax.core.devices import place_like
from burnjax.core.dtypes import describe
from burnjax.store.formats.safetensors_file import read_tensors, write_tensors
from burnjax.train.history import Entry
from burnjax.train.step import TrainState

CHECKPOINTS_FOLDER = "checkpoints"
_KEPT = 2


@dataclasses.dataclass
class Position:
    """How far a run has come, as the host counts it."""

    steps: int = 0
    epochs: int = 0  # Finished ones.
    batches: int = 0  # Taken in the epoch under way.
    history: list[Entry] = dataclasses.field(default_factory=list)


def list_checkpoints(directory: Path) -> list[Path]:
    """Oldest first."""
    return sorted((directory / CHECKPOINTS_FOLDER).glob("step-*.safetensors"))


def save_checkpoint(directory: Path, state: TrainState, position: Position) -> None:
    path = directory / CHECKPOINTS_FOLDER / f"step-{position.steps:010}.safetensors"
    path.parent.mkdir(exist_ok=True)
    write_tensors(path, _by_name(state), {"position": json.dumps(dataclasses.asdict(position))})
    for old in list_checkpoints(directory)[:-_KEPT]:
        old.unlink()


def load_checkpoint(path: Path, template: TrainState) -> tuple[TrainState, Position]:
    arrays, metadata = read_tensors(path)
    expected = _by_name(template)
    for name in sorted(arrays.keys() | expected.keys()):
        found, wanted = describe(arrays.get(name)), describe(expected.get(name))
        if found != wanted:
            raise InputError(
                f"{path} holds {found} for {name}, but this run has {wanted}. Resume with the "
                "model, optimizer and metrics that wrote it."
            )
    leaves = [place_like(arrays[name], leaf) for name, leaf in expected.items()]
    state = jax.tree.unflatten(jax.tree.structure(template), leaves)
    return state, Position(**json.loads(metadata["position"]))


def _by_name(state: TrainState) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
