"""Joining several processes into one run."""

import dataclasses
import os
import re

import jax

from burnjax.core import InputError

# A process that has been silent for this long counts as dead, and ends the others.
_HEARTBEAT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Cluster:
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    slurm: bool = False

    def __bool__(self) -> bool:
        return self != Cluster()

    def join(self) -> None:
        """Call this before JAX first uses a device."""
        self._check()
        is_local = re.match(r"(localhost|127\.[\d.]+|\[::1\]):", self.coordinator or "")
        jax.config.update("jax_enable_preemption_service", False)  # The Learner takes SIGTERM.
        jax.distributed.initialize(
            self.coordinator,
            self.num_processes,
            self.process_id,
            cluster_detection_method="slurm" if self.slurm else "deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=self.coordinator if is_local else None,
        )

    def _check(self) -> None:
        count, number = self.num_processes, self.process_id
        if self.coordinator is not None and not re.fullmatch(r"\S+:\d{1,5}", self.coordinator):
            raise InputError(f"--coordinator is {self.coordinator!r}, but expected HOST:PORT.")
        if self.slurm:
            if "SLURM_STEP_NODELIST" not in os.environ:
                raise InputError("--slurm found no job step. Start the command with srun.")
        elif self.coordinator is None or count is None or number is None:
            raise InputError("Give all of --coordinator, --num-processes and --process-id.")
        elif not 0 <= number < count:
            raise InputError(f"--process-id is {number}, but expected 0 to {count - 1}.")
