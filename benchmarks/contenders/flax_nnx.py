"""Imports NNX, which in flax 0.12.12 reads a private table that jax 0.12.2 no longer has."""

import jax
from jax._src import tree_util


class _PytreeTypes:
    def __contains__(self, cls: type) -> bool:
        return jax.tree_util.is_tree_node(cls)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402

__all__ = ["nnx"]
