"""Telling the C library's allocator to keep memory that it would give back."""

import ctypes
import platform

# Parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def retain_memory() -> None:
    """Keep freed memory in the process, so that each step on a CPU does not page it in again.

    XLA allocates its temporary buffer for each call, and glibc gives any block of over 32 MiB back
    to the system. The page faults can be a third of a step. The process then stays at its peak size.

    Call it before the first JAX computation, whose threads take the setting that they find.
    The `burnjax` command calls it by itself. With another C library than glibc it does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)  # Only the main arena can hold a large block.
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)
