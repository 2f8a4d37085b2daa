"""Turning Ctrl-C and SIGTERM into a request to stop, which the loop meets between steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Interrupted(KeyboardInterrupt):
    """A signal has stopped `fit`, after it saved a checkpoint if it has a directory."""

    def __init__(self, message: str, signal: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = signal


@contextlib.contextmanager
def noting_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the signal received, or 0. A second Ctrl-C stops at once."""
    received = 0

    def note(number: int, frame: Any) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # Only the main thread gets signals.
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
