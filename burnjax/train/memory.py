"""Refusing a run that cannot fit, and naming the options that would help."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from burnjax.core import InputError
from burnjax.core.devices import devices_of
from burnjax.train.distributed import DeviceMesh
from burnjax.train.options import LearnerOptions


def max_bytes(mesh: DeviceMesh) -> int:
    """Return the memory of one device. A CPU's simulated devices share the host's."""
    devices = mesh.own_devices or devices_of(jnp.zeros(()))
    if "bytes_limit" in (stats := devices[0].memory_stats() or {}):
        return int(stats["bytes_limit"])
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with contextlib.suppress(AttributeError):  # Only Linux and FreeBSD have `ulimit -v`.
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(min(limit for limit in limits if limit > 0)) // len(devices)


def bytes_on_each_device(tree: Any, mesh: DeviceMesh) -> int:
    """`tree` is a model or a training state, and may hold mere shapes."""

    def size(path: Any, x: Any) -> int:
        shape = mesh.sharding_of(path, x).shard_shape(x.shape) if mesh.sizes else x.shape
        return int(math.prod(shape) * x.dtype.itemsize)

    return sum(size(*leaf) for leaf in jax.tree.leaves_with_path(tree))


def check_program(mesh: DeviceMesh, options: LearnerOptions, compiled: Any) -> None:
    if (found := compiled.memory_analysis()) is None:
        return
    state = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    if (needed := state + found.temp_size_in_bytes) <= (limit := max_bytes(mesh)):
        return
    remedies = ["a smaller batch_size with a larger accumulate"]
    remedies += ["activation_checkpointing = true"] * (not options.activation_checkpointing)
    remedies += ['precision = "bfloat16"'] * (options.precision == "float32")
    remedies += ["more devices on the fsdp or tensor axis of mesh", "LoRA (model.lora)"]
    raise InputError(
        f"A step needs {needed / 1e9:,.1f} GB on each device, but there "
        f"is room for {limit / 1e9:,.1f} GB. The weights, the optimizer's state and the batch take "
        f"{state / 1e9:,.1f} GB, and activations and gradients the rest. These would help: "
        f"{'; '.join(remedies)}."
    )
