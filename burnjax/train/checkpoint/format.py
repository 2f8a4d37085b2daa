"""A checkpoint: a safetensors file of the training state, and of how far the run has come.

Arrays that are sharded over several processes lie in files beside it, one for each process.
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import safetensors

from burnjax._utils.files import parse_errors
from burnjax.core import InputError, Module, Param
from burnjax.core.devices import place_like
from burnjax.core.dtypes import as_plain, describe
from burnjax.core.flatten import FlatModule
from burnjax.core.memory_maps import release_pages
from burnjax.core.sharding import is_spread, put_shards
from burnjax.optim._internal import without_layouts
from burnjax.store._internal import read_tensors, write_tensors
from burnjax.train.checkpoint.shards import Shards, read_shards, shard_path, write_shards
from burnjax.train.distributed import DeviceMesh
from burnjax.train.history import HistoryEntry, checksum_of
from burnjax.train.output import Sums
from burnjax.train.step.state import ArraysById, TrainState

_POSITION = "position"  # JSON in a tensor of bytes, since a header's size is limited.
_SHARDS = "shards"  # Likewise: the files and the arrays of a sharded checkpoint.
_BEFORE_UPDATE = "model_before_update/"
_MODEL = "model/"
_RECENT_ENTRIES = 100

# Format version 1 stores the fields of `TrainState` and `Position` under their names, so those
# never change, and a field that is added later needs a default. These settings have other names.
_STORED_SETTINGS = {
    "loader.items": "the number of training items",
    "loader.lengths": "the loader's use of lengths",
    "loader.batch_size": "the loader's batch_size",
    "loader.shuffle": "the loader's shuffle",
    "loader.seed": "the loader's seed",
    "loader.drop_last": "the loader's drop_last",
    "loader.shuffle_buffer": "the loader's shuffle_buffer",
}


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
    history: list[HistoryEntry] = dataclasses.field(default_factory=list)
    # If this is set, `history` is abridged, and stands for so many lines of `metrics.jsonl`.
    history_length: int | None = None
    history_checksum: int = 0
    fingerprint: dict[str, Any] = dataclasses.field(default_factory=dict)
    frozen_checksum: int | None = None  # Of the frozen weights, if the checkpoint leaves any out.
    loader_state: dict[str, Any] | None = None  # If its iterator has one.
    extras: Sums = dataclasses.field(default_factory=dict)  # Since the last `train` entry.
    unlogged_extras: Sums = dataclasses.field(default_factory=dict)
    learning_rate: float | None = None  # Of the latest step that has been read.
    muon_follows_layouts: bool = False  # Or else it takes every weight as `[outputs, rest]`.

    @property
    def epoch(self) -> int:
        """The epoch, counted from 1, of the latest step."""
        return self.epochs + (self.batches > 0)

    def add(self, entry: HistoryEntry) -> None:
        self.history.append(entry)
        self.history_checksum = checksum_of([entry], self.history_checksum)

    def abridged(self, essentials: Sequence[HistoryEntry]) -> Self:
        """Return a copy whose size does not grow with the run: few entries, and no tables."""
        kept = {id(entry) for entry in (*essentials, *self.history[-_RECENT_ENTRIES:])}
        history = [
            {name: x for name, x in entry.items() if not isinstance(x, list)}
            for entry in self.history
            if id(entry) in kept
        ]
        return dataclasses.replace(
            self, history=history, history_length=len(self.history), unlogged=list(self.unlogged)
        )

    def to_json(self) -> str:
        settings = {_STORED_SETTINGS.get(name, name): x for name, x in self.settings.items()}
        return json.dumps(vars(self) | {"settings": settings})

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        fields, names = json.loads(text), {stored: x for x, stored in _STORED_SETTINGS.items()}
        fields["settings"] = {names.get(key, key): x for key, x in fields["settings"].items()}
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    arrays: dict[str, Any]
    position: Position

    @classmethod
    def take(
        cls,
        state: TrainState,
        position: Position,
        mesh: DeviceMesh,
        before_update: ArraysById | None,
    ) -> Self:
        """Copy what training is about to change. Only the first process gets the whole arrays."""
        earlier = {_BEFORE_UPDATE + id: array for id, array in (before_update or {}).items()}
        frozen = {} if position.frozen_checksum is None else frozen_weights(state.model)
        arrays = {name: array for name, array in _by_name(state).items() if name not in frozen}
        sharded = {name: Shards.copy_of(x) for name, x in arrays.items() if is_copied_in_shards(x)}
        whole = {name: x for name, x in arrays.items() if name not in sharded}
        return cls(mesh.to_host(whole, first_only=True) | sharded | earlier, position)

    @property
    def sharded(self) -> dict[str, Shards]:
        return {name: x for name, x in self.arrays.items() if isinstance(x, Shards)}

    def own_weights(self, id: str) -> list[Any]:
        """Return as much of a weight as this process has copied."""
        array = self.arrays.get(_MODEL + id)
        return jax.tree.leaves(array.parts if isinstance(array, Shards) else array)

    def write(self, path: Path, mesh: DeviceMesh) -> None:
        """Write this process's share of the files."""
        texts, sharded = {_POSITION: self.position.to_json()}, self.sharded
        if sharded:
            counts = mesh.processes, len(mesh.devices)
            files = [shard_path(path, process, *counts) for process in range(mesh.processes)]
            write_shards(files[jax.process_index()], sharded)
            arrays = {name: [x.shape, x.dtype.name] for name, x in sharded.items()}
            texts[_SHARDS] = json.dumps({"counts": counts, "arrays": arrays})
        if mesh.is_first:
            whole = {name: x for name, x in self.arrays.items() if name not in sharded}
            encoded = {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
            write_tensors(path, whole | encoded, {})

    @classmethod
    def read(cls, path: Path, template: TrainState) -> Self:
        """Of a sharded array, keep only the parts that this process holds in `template`."""
        arrays: dict[str, Any] = read_tensors(path, maps=True)[0]
        with parse_errors(path, "a checkpoint"):
            if _SHARDS in arrays:
                arrays |= _read_sharded(path, json.loads(arrays.pop(_SHARDS).tobytes()), template)
            return cls(arrays, Position.from_json(arrays.pop(_POSITION).tobytes()))

    def restore(self, template: TrainState, mesh: DeviceMesh) -> TrainState:
        expected = _by_name(template)
        shapes = jax.eval_shape(lambda: jax.tree.map(as_plain, expected))
        arrays = {name: x for name, x in self.arrays.items() if not name.startswith(_BEFORE_UPDATE)}
        arrays = _with_master_weights(arrays, shapes)
        kept = {} if self.position.frozen_checksum is None else frozen_weights(template.model)
        for name in sorted(arrays.keys() | (expected.keys() - kept.keys())):
            found, wanted = describe(arrays.get(name)), describe(shapes.get(name))
            if found != wanted:
                raise InputError(
                    f"The checkpoint of step {self.position.steps} holds {found} for {name}, but "
                    f"this run has {wanted}. Resume with the model, optimizer and metrics that "
                    "wrote it."
                )

        def placed(values: Any, like: Any) -> Any:
            if isinstance(values, Shards):
                return values.placed_like(like)
            if mesh.sizes:
                array = put_shards(values, like.sharding)
            else:
                array = place_like(values.copy(), like)
            release_pages()
            if array.dtype == like.dtype:
                return array
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))

        leaves = [placed(arrays[x], like) if x in arrays else like for x, like in expected.items()]
        state: TrainState = jax.tree.unflatten(jax.tree.structure(template), leaves)
        if self.position.muon_follows_layouts:
            return state
        return state.replace(optimizer_state=without_layouts(state.optimizer_state))

    def judged_model(self, template: TrainState, mesh: DeviceMesh) -> tuple[Module, int]:
        """Return the model that the monitored metric was measured on, and its step."""
        earlier = {_in_model(k): x for k, x in self.arrays.items() if k.startswith(_BEFORE_UPDATE)}
        state = Checkpoint(self.arrays | earlier, self.position).restore(template, mesh)
        steps = self.position.steps
        return (state.model, steps - 1) if earlier else (state.averaged_model(), steps)


def read_position(path: Path) -> Position:
    """Read none of the arrays, and so check no checksum."""
    with parse_errors(path, "a checkpoint"), safetensors.safe_open(path, "numpy") as file:
        return Position.from_json(file.get_tensor(_POSITION).tobytes())


def frozen_weights(model: Module) -> ArraysById:
    """Return them by their names in a checkpoint."""
    leaves = FlatModule(model).variables(Param)
    return {_MODEL + x.id: x.array for x in leaves if x.content.frozen}


def is_copied_in_shards(array: jax.Array) -> bool:
    return is_spread(array) and as_plain(array) is array


def _read_sharded(path: Path, index: dict[str, Any], template: TrainState) -> dict[str, Shards]:
    (processes, devices), likes = index["counts"], _by_name(template)
    arrays = {
        name: Shards.room_for(tuple(shape), np.dtype(dtype), likes.get(_in_model(name)))
        for name, (shape, dtype) in index["arrays"].items()
    }
    read_shards((shard_path(path, at, processes, devices) for at in range(processes)), arrays)
    return arrays


def _in_model(name: str) -> str:
    return _MODEL + name.removeprefix(_BEFORE_UPDATE) if name.startswith(_BEFORE_UPDATE) else name


def _with_master_weights(arrays: dict[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
    """Widen a checkpoint from a release that kept 16-bit weights' optimizer state in 16 bits."""
    masters = "master_weights/"
    lacking = [name for name in shapes if name.startswith(masters) and name not in arrays]
    if not lacking:
        return arrays
    sources = {name: _MODEL + name.removeprefix(masters) for name in lacking}
    sources |= {name: name for name in shapes if name.startswith("optimizer_state")}
    return arrays | {
        name: arrays[source].astype(shapes[name].dtype)
        for name, source in sources.items()
        if source in arrays and arrays[source].dtype.itemsize == 2
    }


def _by_name(state: TrainState) -> dict[str, Any]:
    return {_stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _stored_name(path: tuple[Any, ...]) -> str:
    part, *rest = (jax.tree_util.keystr((key,), simple=True) for key in path)
    # A model's arrays go by their dotted ids, as in a record.
    return _MODEL + ".".join(rest) if part == "model" else "/".join([part, *rest])
