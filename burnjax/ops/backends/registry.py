"""The backends that have a name, and the check of a user's own."""

import difflib
import pkgutil
import warnings
from collections.abc import Callable

from burnjax import ops
from burnjax.core.backend_registry import FACTORIES, SUBCLASS_CHECKS, Backend
from burnjax.ops.base.kernels.kernel import KERNELS


def _from_module(name: str) -> Callable[[], Backend]:
    """A backend loads its library only once it is chosen."""
    return lambda: pkgutil.resolve_name(f"{__package__}.{name}:create_backend")()


def register() -> None:
    FACTORIES.update(
        xla=_from_module("xla.backend"),
        reference=Backend,
        ndarray=_from_module("ndarray"),
        tch=_from_module("tch"),
    )
    SUBCLASS_CHECKS.append(_warn_of_misspelt_kernels)


def _warn_of_misspelt_kernels(cls: type[Backend]) -> None:
    """A method that is unlike every kernel and op passes, as a helper."""
    if cls.__module__.startswith("burnjax."):
        return
    for name, member in vars(cls).items():
        is_method = callable(member) or isinstance(member, classmethod)
        if name.startswith("_") or name in KERNELS or not is_method:
            continue
        nearest = difflib.get_close_matches(name.lower(), KERNELS, n=1, cutoff=0.6)
        if nearest or name in vars(ops)["__all__"]:
            advice = f"Did you mean {nearest[0]!r}?" if nearest else "See extend.kernels."
            warnings.warn(
                f"{cls.__name__}.{name} is not a kernel, so no op will call it. {advice} If it is "
                "a helper, start its name with an underscore.",
                stacklevel=3,
            )
