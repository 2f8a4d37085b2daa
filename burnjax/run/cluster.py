"""Joining several processes into one run."""

import contextlib
import dataclasses
import itertools
import os
import re
import tempfile
import zlib
from pathlib import Path

import filelock
import jax

from burnjax.core import InputError

# A process that has been silent for this long counts as dead, and ends the others.
_HEARTBEAT_SECONDS = 30

_held_locks: list[filelock.BaseFileLock] = []  # Until the process ends.


@dataclasses.dataclass(frozen=True)
class Cluster:
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    slurm: bool = False

    def __bool__(self) -> bool:
        return self != Cluster()

    @property
    def size(self) -> int:
        return max(self.num_processes or int(os.environ.get("SLURM_NTASKS", 1)), 1)

    def join(self, devices: int | str | None) -> None:
        """Call this before JAX first uses a device. `devices` is how many this process wants."""
        self._check()
        is_local = re.match(r"(localhost|127\.[\d.]+|\[::1\]):", self.coordinator or "")
        jax.config.update("jax_enable_preemption_service", False)  # The Learner takes SIGTERM.
        jax.distributed.initialize(
            self.coordinator,
            self.num_processes,
            self.process_id,
            self._own_gpus(devices or 1),
            cluster_detection_method="slurm" if self.slurm else "deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=self.coordinator if is_local else None,
        )

    def _own_gpus(self, count: int | str) -> list[int] | None:
        """Share out a host's GPUs, of which each process would otherwise take the first.

        With one each, these are the ones that JAX gives under SLURM. Other platforms ignore them.
        """
        if "JAX_LOCAL_DEVICE_IDS" in os.environ:
            return None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        present = len(visible.split(",")) if visible else None
        if isinstance(count, str) or (present is not None and present <= count):
            # All that it sees. An empty list restricts nothing, whereas for None JAX would take
            # one GPU under SLURM.
            return list(range(present or 0))
        rank = int(os.environ["SLURM_LOCALID"]) if self.slurm else self._local_rank(visible)
        if present is not None and (rank + 1) * count > present:
            raise InputError(
                f"{rank + 1} processes on this host want {count} GPUs each, but "
                f"CUDA_VISIBLE_DEVICES has {present}. Start fewer, or ask for fewer devices."
            )
        return list(range(rank * count, (rank + 1) * count))

    def _local_rank(self, visible: str | None) -> int:
        """Count this run's processes that came before, on this host and with these GPUs."""
        run = zlib.crc32(f"{self.coordinator} {visible} {Path.home()}".encode())
        for rank in itertools.count():
            lock = filelock.FileLock(Path(tempfile.gettempdir(), f"burnjax-{run}-{rank}.lock"))
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0)
                break
        _held_locks.append(lock)
        return rank

    def _check(self) -> None:
        count, number = self.num_processes, self.process_id
        if self.coordinator is not None and not re.fullmatch(r"\S+:\d{1,5}", self.coordinator):
            raise InputError(f"--coordinator is {self.coordinator!r}, but expected HOST:PORT.")
        if self.slurm:
            if not {"SLURM_STEP_NODELIST", "SLURM_LOCALID"} <= os.environ.keys():
                raise InputError("--slurm found no job step. Start the command with srun.")
        elif self.coordinator is None or count is None or number is None:
            raise InputError("Give all of --coordinator, --num-processes and --process-id.")
        elif not 0 <= number < count:
            raise InputError(f"--process-id is {number}, but expected 0 to {count - 1}.")
