"""The models that a loss only reads: a reference, or a teacher."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax import nn
from burnjax.core import Module, Param
from burnjax.core.flatten import FlatModule
from burnjax.nn._internal import has_lora
from burnjax.train.mixed_precision import with_compute_dtype

REFERENCE_KEY = "ref_log_probs"


def frozen_like(model: Module, other: Module) -> Any:
    """Return `other` without dropout or gradients, in the mixed precision that `model` has."""
    dtypes = (leaf.content.compute_dtype for leaf in FlatModule(model).variables(Param))
    if (dtype := next((x for x in dtypes if x is not None), None)) is not None:
        other = with_compute_dtype(other, dtype)
    return lax.stop_gradient(other.no_grad().valid())


def reference_of(loss: str, model: Module, reference: Module | None) -> Any:
    if reference is not None:
        return frozen_like(model, reference)
    if not has_lora(model):
        raise ValueError(
            f"{loss} needs a reference, but the model has no adapters to leave out. Apply LoRA, or "
            f"pass reference=, or put train.token_log_probs(reference, batch) in the batch as "
            f"{REFERENCE_KEY!r}."
        )
    return lax.stop_gradient(nn.without_adapters(model).valid())


def given_log_probs(loss: str, batch: Mapping[str, Any], name: str) -> Array:
    """Return what `token_log_probs` gave for the batch, with a step for each of its tokens."""
    rows, steps = batch["input_ids"].shape
    if (given := batch[name]).shape != (rows, steps - 1):
        raise ValueError(
            f"{loss} got {name} of shape {given.shape}, but expected {(rows, steps - 1)}, as "
            "train.token_log_probs gives them."
        )
    return jnp.pad(given, [(0, 0), (0, 1)])
