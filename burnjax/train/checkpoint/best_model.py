"""Keeping the best model, with which a run may end."""

import dataclasses
from typing import Any

from burnjax._utils.logging import logger
from burnjax.core import InputError, Module, Param
from burnjax.core.flatten import FlatModule
from burnjax.train.checkpoint.format import Checkpoint, is_copied_in_shards
from burnjax.train.checkpoint.manager import CheckpointManager
from burnjax.train.checkpoint.shards import Shards
from burnjax.train.distributed import DeviceMesh
from burnjax.train.history import HistoryEntry, Monitor
from burnjax.train.mesh import put
from burnjax.train.step.state import ArraysById, TrainState


@dataclasses.dataclass
class BestModel:
    """Holds this process's shards of it on the host, or else reads its checkpoint.

    A training metric knows nothing of the epoch's last update, which may have been a bad one. So
    without validation data, the model that an epoch stands for is the one before that update.
    """

    monitor: Monitor
    mesh: DeviceMesh
    checkpoints: CheckpointManager | None
    entry_step: int  # Of the best entry so far, or 0.
    copies_frozen: bool  # A step of the user's may change them.
    _model: ArraysById | None = None
    _before_update: ArraysById | None = None

    def _copy_of(self, state: TrainState) -> dict[str, Any]:
        leaves = FlatModule(state.averaged_model()).leaves
        if not self.copies_frozen:
            leaves = [x for x in leaves if not (isinstance(x.content, Param) and x.content.frozen)]
        return {
            x.id: Shards.copy_of(x.array)
            if is_copied_in_shards(x.array)
            else self.mesh.to_host(x.array)
            for x in leaves
        }

    def before_last_update(self, state: TrainState) -> None:
        if self.monitor.split == "train":
            self._before_update = self._copy_of(state)

    def consider(self, history: list[HistoryEntry], state: TrainState) -> None:
        """Judge the newest entry."""
        before, self._before_update = self._before_update, None
        if self.monitor.split == "train" and before is None:
            return  # A part of an epoch, which a callback has stopped.
        if self.monitor.best(history) is history[-1]:
            self.entry_step = history[-1]["step"]
            self._model = self._copy_of(state) if before is None else before

    def to_save_at(self, step: int) -> ArraysById | None:
        """Return the best model, if the checkpoint of `step` should hold it besides the state."""
        return self._model if self.monitor.split == "train" and step == self.entry_step else None

    def restore(self, last: TrainState) -> tuple[Module, int] | None:
        """Return the model and its step."""
        if self._model is not None:
            step = self.entry_step - (self.monitor.split == "train")
            flat = FlatModule(last.model)
            arrays = {
                x.id: _placed(self._model[x.id], x.array)
                for x in flat.leaves
                if x.id in self._model
            }
            return flat.with_arrays(arrays), step
        if self.entry_step and self.checkpoints is not None:
            try:
                found = Checkpoint.read(self.checkpoints.path(self.entry_step), last)
                return found.judged_model(last, self.mesh)
            except InputError as error:
                logger.warning("Ending with the last model, because the best is lost. %s", error)
        return None


def _placed(values: Any, like: Any) -> Any:
    return values.placed_like(like) if isinstance(values, Shards) else put(values, like.sharding)
