"""Burn's names for dtypes, which its records and its Burnpack files share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from burnjax.store.formats.contents import from_bytes
from burnjax.store.formats.guards import unknown_dtype

_NUMBERS: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(jnp.bfloat16),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "Flex32": np.dtype("float32"),
}
_BOOLS = {"Native": np.uint8, "U8": np.uint8, "U32": np.uint32}


def decode(name: str, data: Any, shape: Any, dtype: Any) -> NDArray[Any]:
    dtype = {"Bool": "Native"} if dtype == "Bool" else dtype
    if isinstance(dtype, str) and dtype in _NUMBERS:
        return from_bytes(name, data, shape, _NUMBERS[dtype])
    if isinstance(dtype, dict) and isinstance(dtype.get("Bool"), str) and dtype["Bool"] in _BOOLS:
        return from_bytes(name, data, shape, _BOOLS[dtype["Bool"]]).astype(bool)
    raise unknown_dtype(repr(name), dtype)


def name_of(dtype: np.dtype[Any]) -> str | dict[str, str]:
    if dtype == np.bool_:
        return {"Bool": "Native"}
    for name, known in _NUMBERS.items():
        if dtype == known:
            return name
    raise TypeError(f"Burn has no dtype {dtype}. Cast the array, or save a .safetensors file.")
