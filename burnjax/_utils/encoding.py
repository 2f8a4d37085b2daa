"""Telling a text file's encoding from its first bytes."""

import codecs

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def wide_encoding(start: bytes) -> str | None:
    """Return UTF-16 or UTF-32, if `start` has the byte-order mark of one."""
    return next((name for marks, name in _MARKS.items() if start.startswith(marks)), None)
