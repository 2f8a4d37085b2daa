"""Flax's parameter trees, in memory or as the MessagePack that `flax.serialization` writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from burnjax._utils.files import parse_errors
from burnjax.store.formats.contents import Contents, named_leaves
from burnjax.store.formats.guards import check_msgpack

_COLLECTIONS = {"params", "batch_stats"}


def read(path: Path) -> Contents:
    with parse_errors(path, "a Flax MessagePack file"):
        check_msgpack(path, content := path.read_bytes())
        tree = serialization.msgpack_restore(content)
        if not isinstance(tree, Mapping):
            raise ValueError("it holds no dict")
        return Contents(from_tree(tree).tensors, "flax")


def from_tree(tree: Mapping[str, Any]) -> Contents:
    """Name any tree of arrays. Linen's collections are merged, since a module holds both."""
    tree = tree.to_pure_dict() if hasattr(tree, "to_pure_dict") else tree  # An NNX State.
    is_linen = (
        "params" in tree and tree.keys() <= _COLLECTIONS and isinstance(tree["params"], Mapping)
    )
    leaves = {
        name: array
        for part in (tree.values() if is_linen else [tree])
        for name, array in named_leaves(part, lambda value: hasattr(value, "shape"))
    }
    # NNX keeps a Dropout's RNG stream in the state, as a key and a count. Ours come from `apply`.
    keys = {name for name, x in leaves.items() if jnp.issubdtype(x.dtype, jax.dtypes.prng_key)}
    streams = keys | {name.removesuffix("key") + "count" for name in keys}
    tensors = {name: np.asarray(x) for name, x in leaves.items() if name not in streams}
    return Contents(tensors, "flax" if is_linen else None)
