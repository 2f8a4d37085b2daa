"""Errors: the one for a user's bad config or file, and help in wording it."""

import difflib
from collections.abc import Iterable

_MAX_CHOICES_SHOWN = 12


class InputError(ValueError):
    """A config, data file or record is at fault. The command line exits with 2 on it."""


def suggest(given: object, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid choice, or else lists the choices."""
    names = list(choices)
    if nearest := difflib.get_close_matches(str(given).lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "There is none to choose from."
    rest = ", ..." if len(names) > _MAX_CHOICES_SHOWN else "."
    return f"Choose from {', '.join(names[:_MAX_CHOICES_SHOWN])}{rest}"
