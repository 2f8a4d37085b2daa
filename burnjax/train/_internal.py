"""What the other packages may use of `train`, besides its public names."""

from burnjax.train.checkpoint.lock import locked
from burnjax.train.checkpoint.manager import CHECKPOINTS_FOLDER
from burnjax.train.checkpoint.resume import changed_settings, refuse_changes
from burnjax.train.distributed import (
    CompiledSteps,
    DeviceMesh,
    chosen_devices,
    host,
    make_cpu_devices,
    processes_agree,
)
from burnjax.train.history import (
    METRICS_FILE,
    HistoryEntry,
    for_json,
    make_entry,
    metrics_of,
    read_history,
    scalar_metrics,
    write_history,
)
from burnjax.train.learner import learner_from_options
from burnjax.train.objective import Objective
from burnjax.train.options import FREE_ON_RESUME, LearnerOptions
from burnjax.train.output import Loss
from burnjax.train.prefetch import is_ready_model
from burnjax.train.signals import noting_signals

__all__ = [
    "CHECKPOINTS_FOLDER",
    "FREE_ON_RESUME",
    "METRICS_FILE",
    "CompiledSteps",
    "DeviceMesh",
    "HistoryEntry",
    "LearnerOptions",
    "Loss",
    "Objective",
    "changed_settings",
    "chosen_devices",
    "for_json",
    "host",
    "is_ready_model",
    "learner_from_options",
    "locked",
    "make_cpu_devices",
    "make_entry",
    "metrics_of",
    "noting_signals",
    "processes_agree",
    "read_history",
    "refuse_changes",
    "scalar_metrics",
    "write_history",
]
