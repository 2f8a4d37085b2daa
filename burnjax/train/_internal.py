"""What the other packages may use of `train`, besides its public names."""

from burnjax.train.batches.checksums import checksum_in_memory, item_arrays, sample_of
from burnjax.train.batches.prefetch import is_ready_model
from burnjax.train.checkpoint.fingerprint import changed_settings
from burnjax.train.checkpoint.lock import locked
from burnjax.train.checkpoint.manager import CHECKPOINTS_FOLDER
from burnjax.train.checkpoint.resume import refuse_changes
from burnjax.train.distributed import DeviceMesh, host, mesh_for, processes_agree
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
from burnjax.train.learner import learner_from_options, predictions
from burnjax.train.memory import bytes_on_each_device, max_bytes
from burnjax.train.mesh import MeshLike, make_cpu_devices, make_mesh
from burnjax.train.options import FREE_ON_RESUME, LearnerOptions
from burnjax.train.output import Loss
from burnjax.train.post_training.dpo import reference_output
from burnjax.train.post_training.reference import REFERENCE_KEY
from burnjax.train.signals import noting_signals
from burnjax.train.step.objective import Objective, RolloutFn
from burnjax.train.step.pure import PureSteps
