"""Signals: Ctrl-C and SIGTERM become a request to stop, which the loop meets between steps."""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.5  # timeout(1) sends one SIGTERM twice: to the process, and to its group.
_GRACE_SECONDS = 3.0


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
    """Note the first signal instead of acting on it. A second one stops without saving."""
    received, first_at = Received(), 0.0

    def note(number: int, frame: Any) -> None:
        nonlocal first_at
        if not received.signal:
            received.signal, first_at = number, time.monotonic()
        elif number == signal.SIGINT or time.monotonic() - first_at > _ECHO_SECONDS:
            raise Interrupted("A second signal stopped the run without saving.", number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only that gets signals.
            if not hasattr(sys, "ps1"):  # A notebook's kernel holds more than this run.
                stack.enter_context(_watchdog())
            for number in _STOPPING:
                earlier = signal.signal(number, note)
                stack.callback(
                    signal.signal, number, signal.SIG_DFL if earlier is None else earlier
                )
        yield received


@contextlib.contextmanager
def _watchdog() -> Iterator[None]:
    """End the process soon after a second signal, even if it is stuck where no handler runs."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier, has_ended = signal.set_wakeup_fd(writer.fileno()), threading.Event()

    def watch() -> None:
        count = 0
        while number := reader.recv(1):
            if earlier != -1:  # asyncio listens there.
                with contextlib.suppress(OSError):
                    os.write(earlier, number)
            count += number[0] in _STOPPING
            if count == 2 and not has_ended.wait(_GRACE_SECONDS):
                os._exit(128 + number[0])

    thread = threading.Thread(target=watch, name="burnjax-signals", daemon=True)
    thread.start()
    with reader, writer:
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            has_ended.set()
            writer.shutdown(socket.SHUT_WR)  # Closing is not enough, since forks hold it too.
            thread.join()
