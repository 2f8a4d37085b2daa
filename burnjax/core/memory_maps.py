"""Reading files that are larger than memory."""

import errno
import mmap
import weakref
from typing import BinaryIO

_open_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def memory_map(file: BinaryIO) -> mmap.mmap:
    """It stays open as long as any array views it."""
    try:
        _open_maps.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:  # Under `ulimit -v`. That must not pass for a damaged file.
        raise MemoryError if error.errno == errno.ENOMEM else error from None
    return mapped


def release_pages() -> None:
    """Keep what has been read through those maps from counting as this process's memory."""
    if advice := getattr(mmap, "MADV_DONTNEED", None):  # Windows lacks it.
        for mapped in list(_open_maps):
            mapped.madvise(advice)
