"""Printing text from a user's files, which may hold control characters that a terminal obeys."""

import re
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def escaped_for(stream: TextIO, text: str) -> str:
    """Escape control characters for a terminal. A pipe or a file gets the exact text."""
    if not stream.isatty():
        return text
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
