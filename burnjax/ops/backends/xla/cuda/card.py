"""The card that this process has, and whether Triton can compile for it."""

import functools
import os
import re
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from burnjax._utils.logging import logger
from burnjax.core import InputError

VARIABLE = "BURNJAX_COMPUTE_CAPABILITY"
_OLDEST = 80  # Ampere, the first with bfloat16 and asynchronous copies.


class Card(NamedTuple):
    compute_capability: int  # 90 for 9.0.
    device: Any  # None if the variable stands in for one.


@functools.cache
def find() -> Card | str:
    """Return the card, or the reason why there is none to use."""
    device = jax.local_devices()[0]
    if "cuda" in device.client.platform_version.lower():
        version = device.compute_capability
    elif version := os.environ.get(VARIABLE):
        if not re.fullmatch(r"\d+\.\d", version):
            raise InputError(f"{VARIABLE} is {version!r}, but expected a version such as 9.0.")
        device = None
    else:
        return "JAX has no CUDA device"
    if (number := int(version.replace(".", ""))) < _OLDEST:
        return f"the compute capability is {version}, and the kernels need 8.0"
    return Card(number, device)


def compute_capability() -> int:
    card = find()
    assert isinstance(card, Card)
    return card.compute_capability


@functools.cache
def jax_triton() -> Any | str:
    """Return that module, or the reason why the Triton kernels cannot run."""
    if isinstance(card := find(), str):
        return card
    try:
        from triton.backends.nvidia import driver

        # Of Triton 3.7, jax-triton needs only this name, and PyTorch may hold Triton at 3.6.
        vars(driver).setdefault("TMA_TF32", 11)
        import jax_triton
    except ImportError as error:
        reason = f"jax-triton is unusable ({error}). The CUDA extras install it, from Python 3.12"
        logger.warning("Running without the Triton kernels, which is slower: %s.", reason)
        return reason
    # Its rule keeps every call, and has a signature that jax 0.12 no longer uses.
    partial_eval.dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)
    return jax_triton
