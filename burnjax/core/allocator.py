"""Telling the C library's allocator to keep memory that it would give back."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # Parameters of glibc's `mallopt`.
_LARGEST_KEPT, _MOST_KEPT = 32 * 2**20, 256 * 2**20


def retain_memory() -> None:
    """Have glibc keep freed blocks of up to 32 MiB, so that each step does not page them in again.

    The native kernels keep XLA's larger buffers by themselves. This is for the rest, such as a
    data loader's arrays. It also makes all threads share one arena, so that memory which one
    has freed serves the others.

    Call it before the first JAX computation, whose threads keep the setting that they find. The
    `burnjax` command calls it by itself. With another C library than glibc, it does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
