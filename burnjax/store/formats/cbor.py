"""The part of CBOR that a Burnpack's table uses.

A general decoder such as cbor2 would also act on tags, which compile regular expressions and share
values, and would hash keys of any type.
"""

import io
from collections.abc import Mapping
from typing import Any

from burnjax.store.formats.guards import MAX_DEPTH, brief, read_exactly

_MAX_VALUES = 3_000_000  # Burn allows 100,000 tensors, and each takes about 15.
_UNSIGNED, _NEGATIVE, _BYTES, _TEXT, _ARRAY, _MAP, _TAG, _SIMPLE = range(8)
_ARGUMENT_BYTES = {24: 1, 25: 2, 26: 4, 27: 8}


def dumps(value: int | str | list[Any] | Mapping[str, Any]) -> bytes:
    """Integers are unsigned."""
    if isinstance(value, str):
        return _head(_TEXT, len(text := value.encode())) + text
    if isinstance(value, list):
        return _head(_ARRAY, len(value)) + b"".join(map(dumps, value))
    if isinstance(value, Mapping):
        return _head(_MAP, len(value)) + b"".join(dumps(x) + dumps(y) for x, y in value.items())
    return _head(_UNSIGNED, value)


def _head(kind: int, argument: int) -> bytes:
    if argument < min(_ARGUMENT_BYTES):
        return bytes([32 * kind + argument])
    code, size = next(each for each in _ARGUMENT_BYTES.items() if argument < 256 ** each[1])
    return bytes([32 * kind + code]) + argument.to_bytes(size)


def loads(content: bytes) -> Any:
    """Floats, bools and nulls all become None, since no tensor's entry holds one."""
    file, budget = io.BytesIO(content), _MAX_VALUES

    def value(depth: int) -> Any:
        nonlocal budget
        if (budget := budget - 1) < 0 or depth > MAX_DEPTH:
            raise ValueError(f"its table has over {_MAX_VALUES:,} values or {MAX_DEPTH} levels")
        kind, argument = divmod(read_exactly(file, 1)[0], 32)
        if kind == _TAG or argument > max(_ARGUMENT_BYTES):
            raise ValueError("its table has a CBOR tag or an open length, which Burn never writes")
        if argument in _ARGUMENT_BYTES:
            argument = int.from_bytes(read_exactly(file, _ARGUMENT_BYTES[argument]))
        if kind in (_BYTES, _TEXT):
            data = read_exactly(file, argument)
            return data.decode() if kind == _TEXT else data
        if kind == _ARRAY:
            return [value(depth + 1) for _ in range(argument)]
        if kind == _MAP:
            return mapping(argument, depth + 1)
        return {_UNSIGNED: argument, _NEGATIVE: -1 - argument, _SIMPLE: None}[kind]

    def mapping(length: int, depth: int) -> dict[str, Any]:
        items: dict[str, Any] = {}
        for _ in range(length):
            if not isinstance(key := value(depth), str) or key in items:
                raise ValueError(f"its table has the key {brief(key)} twice, or not as text")
            items[key] = value(depth)
        return items

    return value(0)
