"""Signals: Ctrl-C and SIGTERM become a request to stop, which the loop meets between steps."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupted(KeyboardInterrupt):
    """A signal has stopped `fit`, after it saved a checkpoint if it has a directory.

    Attributes:
        signal: The signal's number.
    """

    def __init__(self, message: str, signal: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = signal


@dataclasses.dataclass
class Received:
    signal: int = 0


@contextlib.contextmanager
def noting_signals() -> Iterator[Received]:
    """Note a signal instead of acting on it. A second Ctrl-C stops at once."""
    received = Received()

    def note(number: int, frame: Any) -> None:
        if received.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.signal = number

    numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # Only the main thread gets signals.
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
