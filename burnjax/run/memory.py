"""Refusing a model that cannot fit, before any of it is allocated."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from burnjax.core import InputError, Module
from burnjax.core.devices import devices_of


def check_fits(shapes: Module) -> None:
    """A lower bound is enough here. Whatever else runs out of memory ends the run when it does."""
    size, limit = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)), _max_bytes()
    if size > limit:
        raise InputError(
            f"The model has {shapes.num_params():,} parameters, which take {size / 1e9:,.1f} GB, "
            f"but there is room for {limit / 1e9:,.1f} GB. Training needs about five times the "
            "model's size. Choose a smaller model."
        )


def _max_bytes() -> int:
    stats: Any = devices_of(jnp.zeros(()))[0].memory_stats() or {}  # Of the default device.
    if "bytes_limit" in stats:
        return int(stats["bytes_limit"])
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with contextlib.suppress(AttributeError):  # Only Linux and FreeBSD have `ulimit -v`.
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(min(limit for limit in limits if limit > 0))
