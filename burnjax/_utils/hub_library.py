"""Importing transformers, which reads tokenizers and chat templates without PyTorch."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from burnjax.core import InputError

_hides_pytorch = False


def hide_pytorch_from_transformers() -> None:
    """Spare the seconds of importing PyTorch, which transformers does wherever it finds it.

    transformers then has no models for the rest of the process. So this is only for a process in
    which no code of the user's runs.
    """
    global _hides_pytorch
    _hides_pytorch = True


def import_transformers(needed_for: str) -> Any:
    """Import it without its notice that PyTorch is missing."""
    with muted("transformers"):
        return _imported(needed_for)


@contextlib.contextmanager
def muted(*loggers: str) -> Iterator[None]:
    """Drop what these loggers say themselves. Their children still speak."""

    def is_kept(record: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, loggers):
            logger.addFilter(is_kept)
            stack.callback(logger.removeFilter, is_kept)
        yield


def _imported(needed_for: str) -> Any:
    is_hidden = _hides_pytorch and "torch" not in sys.modules
    if is_hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]  # It looks only once.
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise InputError(
            f"{needed_for} needs transformers ({error}). Run `pip install 'burnjax[hub]'`."
        ) from None
    finally:
        if is_hidden:
            del sys.modules["torch"]
