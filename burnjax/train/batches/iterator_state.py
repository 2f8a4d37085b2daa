"""Iterators that save their own position, as Grain's do with `get_state` and `set_state`."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from burnjax._utils.logging import logger

_BYTES = "burnjax.bytes"


def saved_state(iterator: Iterator[Any]) -> str | None:
    """Return it as JSON, if the iterator has one that JSON can hold."""
    if not (hasattr(iterator, "get_state") and hasattr(iterator, "set_state")):
        return None
    state = iterator.get_state()
    try:
        return json.dumps(state, default=_encoded)
    except TypeError:
        return None


def restore_state(iterator: Any, state: str) -> bool:
    try:
        iterator.set_state(json.loads(state, object_hook=_decoded))
    except Exception as error:  # Grain promises nothing of a state from another version.
        logger.warning("The loader refused its saved position, so it is read again. %r", error)
        return False
    return True


def _encoded(value: Any) -> Any:
    if isinstance(value, bytes):
        return {_BYTES: value.hex()}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError


def _decoded(value: dict[str, Any]) -> Any:
    return bytes.fromhex(value[_BYTES]) if _BYTES in value else value
