"""What `burnjax train` writes in a run's folder, besides what the Learner does."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from burnjax.core import InputError
from burnjax.models._internal import Origin
from burnjax.run import run_dir
from burnjax.run.config.types import Toml
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.provenance import DataFingerprint


@dataclasses.dataclass
class RunWriter:
    """It writes nothing before the Learner has accepted the folder, or once the folder is lost."""

    folder: Path
    resolved: Toml
    preprocessing: Preprocessing
    fingerprint: DataFingerprint
    check_held: Callable[[], None] | None = None  # Only the first process holds the lock.
    origin: Origin | None = None
    _has_begun: bool = False

    def begin(self, step: int) -> None:
        if step == 0 and run_dir.last_finished(run_dir.read_summary(self.folder)):
            raise InputError(
                f"Cannot lengthen {self.folder}: its checkpoints are gone, so training would start "
                "again and replace its finished model. Restore them, or choose another --out."
            )
        if self.check_held is not None:
            self._has_begun = True
            run_dir.begin(self.held(), self.resolved, self.preprocessing, self.fingerprint)
            folder = self.held() / run_dir.PRETRAINED
            if self.origin is not None and not (folder / "config.json").exists():
                self.origin.write(folder)

    def held(self) -> Path:
        """Return the folder to write in, if it is still this run's."""
        if self.check_held is not None:
            self.check_held()
        return self.folder

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            if self._has_begun:
                with contextlib.suppress(OSError):  # A full disk must not hide the first error.
                    run_dir.write_status(
                        self.held(), {"status": status, "error": str(error) or None}
                    )
            raise
