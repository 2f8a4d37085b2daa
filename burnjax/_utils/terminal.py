"""Printing text from a user's files, which may hold control characters that a terminal obeys."""

import re
import sys
from typing import TextIO

# The surrogates stand for the bytes of a file's name that are not UTF-8.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\udc80-\udcff]|\r(?!\n)")


def escaped_for(stream: TextIO, text: str) -> str:
    """Escape control characters for a terminal. A pipe or a file gets the exact text."""
    if not stream.isatty():
        return text
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]) % 256:02x}", text)


def print_error(text: str) -> None:
    # Looked up each time, since the dashboard and notebooks replace the stream.
    print(escaped_for(sys.stderr, text.removesuffix("\n")), file=sys.stderr, flush=True)
