"""A model's constants, in a file's metadata: a strict loader refuses a tensor that it lacks."""

import base64
import json
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from burnjax.core.constants import Constants
from burnjax.core.records import Record
from burnjax.store.formats.contents import from_bytes
from burnjax.store.formats.guards import checked_dict

_KEY = "burnjax_constants"
_MAX_BYTES_IN_METADATA = 64 * 2**20  # Both formats limit it to about 100 MB, and base64 is longer.


def packed(constants: Constants) -> tuple[Record, dict[str, str]]:
    """Return tensors of bytes for those that are too large for the metadata, and the metadata."""
    entries, tensors, room = {}, {}, _MAX_BYTES_IN_METADATA
    for id, array in sorted(constants.items(), key=lambda item: item[1].nbytes):
        entries[id] = {"dtype": array.dtype.name, "shape": array.shape}
        data = np.ravel(array).view(np.uint8)
        if (room := room - data.size) >= 0:
            entries[id]["data"] = base64.b64encode(data.data).decode()
        else:
            tensors[f"{_KEY}.{id}"] = data
    return tensors, {_KEY: json.dumps(entries, separators=(",", ":"))} if entries else {}


def unpacked(tensors: Record, metadata: Mapping[str, str]) -> Constants:
    """Undo `packed`. Its tensors are taken out of `tensors`."""
    constants = {}
    for id, entry in checked_dict(_KEY, json.loads(metadata.get(_KEY, "{}"))).items():
        dtype = np.dtype(checked_dict(f"the constant {id!r}", entry, "dtype", "shape")["dtype"])
        if not (jnp.issubdtype(dtype, np.number) or dtype.kind == "b"):
            raise ValueError(f"the constant {id!r} has the dtype {dtype}")
        if "data" in entry:
            data = base64.b64decode(entry["data"], validate=True)
        else:
            data = tensors.pop(f"{_KEY}.{id}").tobytes()
        constants[id] = from_bytes(id, data, entry["shape"], dtype)
    return constants
