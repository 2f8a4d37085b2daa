"""Losses as modules."""

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat

from burnjax import ops
from burnjax.core import Config, Module
from burnjax.core.config import Fraction
from burnjax.ops.losses import Reduction


class CrossEntropyLoss(Module):
    """Scores `[..., classes]` logits against `[...]` integer targets, as `ops.cross_entropy`."""

    weights: Array | None
    pad_tokens: tuple[int, ...]
    smoothing: float

    def forward(self, output: Array, targets: Array, reduction: Reduction = "mean") -> Array:
        return ops.cross_entropy(
            output,
            targets,
            weights=self.weights,
            smoothing=self.smoothing,
            pad_tokens=self.pad_tokens,
            reduction=reduction,
        )


class CrossEntropyLossConfig(Config):
    """`weights` has one value a class. Targets in `pad_tokens` count nowhere."""

    pad_tokens: tuple[int, ...] | None = None
    weights: tuple[PositiveFloat, ...] | None = None
    smoothing: Fraction | None = None

    def init(self) -> CrossEntropyLoss:
        weights = None if self.weights is None else jnp.array(self.weights, jnp.float32)
        return CrossEntropyLoss(weights, self.pad_tokens or (), self.smoothing or 0.0)
