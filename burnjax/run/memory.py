"""Refusing a model that cannot fit, and giving its size when memory runs out all the same."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from burnjax.core import InputError, Module
from burnjax.core.devices import devices_of

_TRAINING = "Training needs about five times the model's size."


def check_fits(model: Module, state: Any = None) -> None:
    """Both may be mere shapes. `state` is all that training keeps, the model included.

    A lower bound is enough here. Whatever else runs out of memory ends the run when it does.
    """
    if _bytes(model if state is None else state) > (limit := _max_bytes()):
        raise InputError(
            f"{_size_of(model)}, but there is room for {limit / 1e9:,.1f} GB. {_TRAINING} "
            "Choose a smaller model."
        )


def is_exhausted(error: BaseException) -> bool:
    """jax 0.11 calls the failure INTERNAL when it comes from an earlier computation."""
    words = ("RESOURCE_EXHAUSTED", "Out of memory")
    return isinstance(error, MemoryError) or any(each in str(error) for each in words)


@contextlib.contextmanager
def noting_size(make_model: Callable[[], Module]) -> Iterator[None]:
    """If memory runs out within, add the model's size to the error."""
    try:
        yield
    except Exception as error:
        if is_exhausted(error):
            with contextlib.suppress(Exception):  # A user's function may need real arrays.
                error.add_note(f"{_size_of(jax.eval_shape(make_model))}. {_TRAINING}")
        raise


def _size_of(model: Module) -> str:
    size = _bytes(model) / 1e9
    return f"The model has {model.num_params():,} parameters, which take {size:,.1f} GB"


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _max_bytes() -> int:
    stats: Any = devices_of(jnp.zeros(()))[0].memory_stats() or {}  # Of the default device.
    if "bytes_limit" in stats:
        return int(stats["bytes_limit"])
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with contextlib.suppress(AttributeError):  # Only Linux and FreeBSD have `ulimit -v`.
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(min(limit for limit in limits if limit > 0))
