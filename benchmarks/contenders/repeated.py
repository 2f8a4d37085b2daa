"""A contender that is one blocking function."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass
class Repeated:
    step: Callable[[], float]
    compile_seconds: float | None = None
    pid: int | str = "self"  # Of the process that does the work.
    peak_device_bytes: Callable[[], int | None] = lambda: None
    temporary_bytes = None

    def wait(self) -> None:
        pass
