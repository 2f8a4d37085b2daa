"""What is checked when a module is made or changed, so that flattening need check nothing."""

from collections import Counter
from typing import Any

import jax
import numpy as np

from burnjax.core.dtypes import as_array
from burnjax.core.fields import id_names
from burnjax.core.flatten import FlatModule, KeyPath, Leaf, Node, dotted, untie_error


def validate(module: Node) -> None:
    """Check a new module, and give it its own containers and device arrays."""
    cls = type(module)
    if strays := vars(module).keys() - id_names(cls).keys() - vars(Node).keys():
        raise TypeError(
            f"{cls.__name__} sets {', '.join(sorted(strays))}, which jax.jit would drop. "
            "Declare each as a field, with `burnjax.field(init=False)`."
        )
    flat = FlatModule(module, on_static=lambda path, value: _check_static(cls, path, value))
    for id, count in Counter(id for leaf in flat.leaves for id in leaf.ids).items():
        if count > 1:
            raise ValueError(
                f"{cls.__name__} has {count} arrays with the id {id!r}. Rename a field or a key."
            )
    rebuilt = flat.rebuild(_on_device)
    for name in id_names(cls):
        # A part that is a module is validated already, and keeps its identity.
        if not isinstance(getattr(module, name), Node):
            vars(module)[name] = getattr(rebuilt, name)


def _on_device(leaf: Leaf) -> Any:
    if isinstance(leaf.content, np.ndarray):
        return as_array(leaf.content, f"The constant {leaf.id!r}")
    return leaf.content


def _check_static(cls: type, path: KeyPath, value: Any) -> None:
    owner = getattr(value, "__self__", None)
    hidden = isinstance(owner, Node) or any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    )
    if hidden or not _is_hashable(value):
        reason = "holds arrays that would not be trained or saved" if hidden else "is not hashable"
        raise TypeError(
            f"{cls.__name__}.{dotted(path)} is a {type(value).__name__}, so it is static, but it "
            f"{reason}. Keep arrays in Params, States, modules, lists, tuples or dicts, and make "
            "other values hashable."
        )


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def check_ties_kept(caller: str, before: Node, after: Any) -> None:
    leaf_at = {path: leaf for leaf in FlatModule(after).leaves for path in leaf.paths}
    for tie in FlatModule(before).leaves:
        if len({id(leaf_at[path]) for path in tie.paths if path in leaf_at}) > 1:
            raise untie_error(caller, tie.ids)
