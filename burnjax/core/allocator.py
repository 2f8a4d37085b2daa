"""Telling the C library's allocator to keep memory that it would give back."""

import ctypes
import functools
import mmap
import platform
import threading
import time
from collections.abc import Callable

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # Parameters of glibc's `mallopt`.
_HUGE_PAGES = 14  # MADV_HUGEPAGE
_SLACK_BYTES = 32 * 2**20
_POLL_SECONDS, _REST_SECONDS = 0.025, 2


def retain_memory() -> None:
    """Keep freed memory in the process, so that each step on a CPU does not page it in again.

    XLA allocates its temporary buffer for each call, and glibc gives any block of over 32 MiB back
    to the system. The page faults can be a third of a step. With this, the process stays at the
    size that a step needs, with at times a spare buffer. It also asks Linux for transparent huge
    pages, which make both a page fault and a walk over a large array cheaper.

    Call it before the first JAX computation, whose threads keep the setting that they find. The
    `burnjax` command calls it by itself. With another C library than glibc, it does nothing.
    """
    if keep_freed_memory():
        _start(_trim_on_growth)


def keep_freed_memory() -> bool:
    """Set glibc's parameters, ask for huge pages, and say whether this is glibc."""
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)  # Only the main arena can hold a large block.
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)
    _start(_advise_huge_pages)
    return True


@functools.cache
def _start(watcher: Callable[[], None]) -> None:
    threading.Thread(target=watcher, name=f"burnjax{watcher.__name__}", daemon=True).start()


def _advise_huge_pages() -> None:
    """The advice does not extend to where the heap grows, so it is given again."""
    libc = ctypes.PyDLL(None)  # These return at once, so they keep the GIL.
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    start = advised = libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE
    while True:
        time.sleep(_POLL_SECONDS)
        if (end := libc.sbrk(0)) > advised:
            libc.madvise(start, end - start, _HUGE_PAGES)
        advised = max(end, start)


def _trim_on_growth() -> None:
    """Give back the free pages whenever the process outgrows the most that it has needed.

    In older glibc (bug 30723), an aligned block may not fit the hole that it left. So XLA's buffer
    moves now and then, and each move would grow the process by the buffer's size.
    """
    trim, process = ctypes.CDLL(None).malloc_trim, psutil.Process()
    needed = spare = 0
    rest_ends: float | None = None
    while True:
        time.sleep(_POLL_SECONDS)
        spares = 1 if rest_ends is None else 2 * (time.monotonic() < rest_ends)
        if (before := process.memory_info().rss) <= needed + spares * spare + _SLACK_BYTES:
            continue
        trim(ctypes.c_size_t(0))
        if rest_ends is not None:  # What gathered meanwhile is not the size of one buffer.
            rest_ends, spare = None, 0
        elif (after := process.memory_info().rss) > needed:
            needed = after
        elif not spare:  # The buffer may go on moving between two holes, so one may stay.
            spare = before - after
        else:  # Trimming often would bring the page faults back, so for a while two may.
            rest_ends = time.monotonic() + _REST_SECONDS
