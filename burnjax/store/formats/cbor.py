"""Reading the part of CBOR that a Burnpack's table uses.

cbor2 would also act on tags, which compile regular expressions and share values, and would hash
keys of any type.
"""

import io
from typing import Any

from burnjax.store.formats.guards import MAX_DEPTH, brief, read_exactly

_MAX_VALUES = 3_000_000  # Burn allows 100,000 tensors, and each takes about 15.
_UNSIGNED, _NEGATIVE, _BYTES, _TEXT, _ARRAY, _MAP, _TAG, _SIMPLE = range(8)
_ARGUMENT_BYTES = {24: 1, 25: 2, 26: 4, 27: 8}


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
