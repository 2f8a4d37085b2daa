"""Telling the C library's allocator to keep memory that it would give back."""

import ctypes
import functools
import platform
import threading
import time

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # Parameters of glibc's `mallopt`.
_SLACK_BYTES = 32 * 2**20
_POLL_SECONDS, _REST_SECONDS = 0.025, 2


def retain_memory() -> None:
    """Keep freed memory in the process, so that each step on a CPU does not page it in again.

    XLA allocates its temporary buffer for each call, and glibc gives any block of over 32 MiB back
    to the system. The page faults can be a third of a step. With this, the process stays at the
    size that a step needs, with at times a spare buffer.

    Call it before the first JAX computation, whose threads keep the setting that they find. The
    `burnjax` command calls it by itself. With another C library than glibc, it does nothing.
    """
    if keep_freed_memory():
        _start_trimming()


def keep_freed_memory() -> bool:
    """Set glibc's parameters, and say whether this is glibc."""
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)  # Only the main arena can hold a large block.
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)
    return True


@functools.cache
def _start_trimming() -> None:
    threading.Thread(target=_trim_on_growth, name="burnjax-trim", daemon=True).start()


def _trim_on_growth() -> None:
    """Give back the free pages whenever the process outgrows the most that it has needed.

    In older glibc (bug 30723), an aligned block may not fit the hole that it left. So XLA's buffer
    moves now and then, and each move would grow the process by the buffer's size.
    """
    trim, process = ctypes.CDLL(None).malloc_trim, psutil.Process()
    needed = spare = 0
    while True:
        time.sleep(_POLL_SECONDS)
        if (before := process.memory_info().rss) <= needed + spare + _SLACK_BYTES:
            continue
        trim(ctypes.c_size_t(0))
        if (after := process.memory_info().rss) > needed:
            needed = after
        elif not spare:  # The buffer may go on moving between two holes, so one may stay.
            spare = before - after
        else:
            spare = 0
            time.sleep(_REST_SECONDS)  # Trimming often would bring the page faults back.
