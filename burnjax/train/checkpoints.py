"""A checkpoint: a safetensors file of the training state, and of how far the run has come."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from burnjax.core import InputError
from burnjax.core.devices import place_like
from burnjax.core.dtypes import as_plain, describe
from burnjax.store.formats.contents import reading
from burnjax.store.formats.safetensors_file import read_tensors, write_tensors
from burnjax.train.history import Entry
from burnjax.train.placement import Placement
from burnjax.train.step import TrainState

_POSITION = "position"  # JSON in a tensor of bytes, since a header's size is limited.


@dataclasses.dataclass
class Position:
    """How far a run has come, as the host counts it."""

    settings: dict[str, Any]  # What a resume may not change.
    steps: int = 0
    epochs: int = 0  # Finished ones.
    epoch_start: int = 0  # The step with which the last of those ended.
    batches: int = 0  # Taken in the epoch under way.
    checksum: int = 0  # Of those batches.
    owes_validation: bool = False
    # The weighted loss, weight, gradient norm and number of the steps since the last logged one.
    unlogged: list[float] = dataclasses.field(default_factory=lambda: [0.0] * 4)
    history: list[Entry] = dataclasses.field(default_factory=list)

    @property
    def epoch(self) -> int:
        """The epoch, counted from 1, of the latest step."""
        return self.epochs + (self.batches > 0)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    arrays: dict[str, Any]
    position: Position

    @classmethod
    def take(cls, state: TrainState, position: Position, placement: Placement) -> Self:
        """Copy what training is about to change."""
        lists: Any = {"history": list(position.history), "unlogged": list(position.unlogged)}
        return cls(placement.to_host(_by_name(state)), dataclasses.replace(position, **lists))

    def write(self, path: Path) -> None:
        text = json.dumps(vars(self.position)).encode()
        write_tensors(path, {**self.arrays, _POSITION: np.frombuffer(text, np.uint8)}, {})

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays, _ = read_tensors(path)
        with reading(path, "a checkpoint"):
            return cls(arrays, Position(**json.loads(arrays.pop(_POSITION).tobytes())))

    def restore(self, template: TrainState, placement: Placement) -> TrainState:
        expected = _by_name(template)
        shapes = jax.eval_shape(lambda: jax.tree.map(as_plain, expected))
        for name in sorted(self.arrays.keys() | expected.keys()):
            found, wanted = describe(self.arrays.get(name)), describe(shapes.get(name))
            if found != wanted:
                raise InputError(
                    f"The checkpoint of step {self.position.steps} holds {found} for {name}, but "
                    f"this run has {wanted}. Resume with the model, optimizer and metrics that "
                    "wrote it."
                )

        def placed(values: Any, like: Any) -> Any:
            array = (
                placement.put(values, like.sharding)
                if placement.devices
                else place_like(values, like)
            )
            if array.dtype == like.dtype:
                return array
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))

        leaves = [placed(self.arrays[name], like) for name, like in expected.items()]
        state: TrainState = jax.tree.unflatten(jax.tree.structure(template), leaves)
        return state


def _by_name(state: TrainState) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
