"""Refusing a model that cannot fit, and giving its size when memory runs out all the same."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from burnjax.core import InputError, Module
from burnjax.train._internal import DeviceMesh, bytes_on_each_device, max_bytes

_TRAINING = "Training needs about five times the model's size."


def check_fits(model: Module, state: Any = None, mesh: Mesh | None = None) -> None:
    """Both may be mere shapes. `state` is all that training keeps, the model included.

    This is a lower bound. The Learner checks the whole step, once that is compiled.
    """
    devices = DeviceMesh.declared(mesh, model)
    needed = bytes_on_each_device(model if state is None else state, devices)
    if needed > (limit := max_bytes(devices)):
        raise InputError(
            f"{_size_of(model)}, and the run needs at least {needed / 1e9:,.1f} GB on each device, "
            f"but there is room for {limit / 1e9:,.1f} GB. {_TRAINING} Choose a smaller model, "
            "give train.mesh more devices on its fsdp or tensor axis, or train only adapters, with "
            "model.lora and model.quantize."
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
    size = bytes_on_each_device(model, DeviceMesh()) / 1e9
    return f"The model has {model.num_params():,} parameters, which take {size:,.1f} GB"
