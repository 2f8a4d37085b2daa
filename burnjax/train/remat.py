"""Activation checkpointing that also saves memory on a CPU, where `jax.checkpoint` saves none."""

from typing import Any

import jax
from jax import Array

from burnjax.core import Module
from burnjax.ops._internal import barrier
from burnjax.train.blocks import Call, closure_of, first_float, transform_blocks


def rematerialized(model: Module) -> Module:
    """Return a model whose blocks keep only their inputs for the backward pass."""
    return transform_blocks(model, recomputing)


def recomputing(block: Module, call: Call) -> Call:
    """Keep only what `call` reads. Run it again once it has a cotangent."""
    pure, inputs = closure_of(block, call)

    def backward(inputs: tuple[Array, ...], cotangents: Any) -> Any:
        return jax.vjp(pure, *barrier(inputs, first_float(cotangents)))[1](cotangents)

    function = jax.custom_vjp(pure)
    function.defvjp(lambda *inputs: (pure(*inputs), inputs), backward)
    return lambda: function(*inputs)
