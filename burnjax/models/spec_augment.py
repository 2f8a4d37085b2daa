"""SpecAugment: masking spans of a spectrogram's frames and of its frequency bins, in training."""

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeInt, PositiveInt

from burnjax import ops
from burnjax.core import Config, Module, next_key
from burnjax.core.config import Fraction


class SpecAugmentConfig(Config):
    """SpecAugment, under transformers' names.

    Attributes:
        mask_time_prob: The share of the frames that the spans would cover without overlap.
        mask_time_length: The frames in a span.
        mask_time_min_masks: The fewest spans in a row.
        mask_feature_prob: Like `mask_time_prob`, for the frequency bins.
        mask_feature_length: The bins in a span.
        mask_feature_min_masks: The fewest such spans in a row.
    """

    mask_time_prob: Fraction = 0.05
    mask_time_length: PositiveInt = 10
    mask_time_min_masks: NonNegativeInt = 2
    mask_feature_prob: Fraction = 0.0
    mask_feature_length: PositiveInt = 10
    mask_feature_min_masks: NonNegativeInt = 0


class SpecAugment(Module):
    """Zeroes spans of `[batch, bins, frames]` features."""

    config: SpecAugmentConfig

    def forward(self, x: Array) -> Array:
        own, (batch, bins, frames) = self.config, x.shape
        if self.training and own.mask_time_prob:
            options = own.mask_time_prob, own.mask_time_length, own.mask_time_min_masks
            x = ops.mask_fill(x, _spans(batch, frames, *options)[:, None], 0)
        if self.training and own.mask_feature_prob:
            options = own.mask_feature_prob, own.mask_feature_length, own.mask_feature_min_masks
            x = ops.mask_fill(x, _spans(batch, bins, *options)[..., None], 0)
        return x


def _spans(batch: int, size: int, prob: float, length: int, fewest: int) -> Array:
    """Mark spans with distinct starts. Their number is rounded up or down at random."""
    count = jnp.floor(prob * size / length + jax.random.uniform(next_key()))
    count = jnp.minimum(jnp.maximum(count, fewest), size // length)
    places = jnp.tile(jnp.arange(max(size - length + 1, 0)), (batch, 1))
    is_start = jax.random.permutation(next_key(), places, 1, independent=True) < count
    started = jnp.pad(is_start, [(0, 0), (length, size - places.shape[1])]).cumsum(1)
    return started[:, length:] > started[:, :-length]
