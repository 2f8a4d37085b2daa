"""Similarity losses."""

from typing import Annotated

from jax import Array
from pydantic import Field, NonNegativeFloat, PositiveFloat

from burnjax import ops
from burnjax._utils.checks import NUMBERS, check_rank, check_shape, floats, operand
from burnjax.core import Module
from burnjax.nn.checks import nan_unless
from burnjax.nn.config import WeightlessConfig
from burnjax.nn.losses.pointwise import is_sign, reduced
from burnjax.ops._internal import Reduction, upcast_op


class CosineEmbeddingLoss(Module):
    """Pulls pairs of embeddings together or pushes them apart, by their cosine similarity.

    The loss is `1 - cos` for a pair whose target is 1, and `max(0, cos - margin)` for a target of
    -1.
    """

    margin: float = 0.0
    reduction: Reduction = "mean"

    def forward(
        self, first: Array, second: Array, targets: Array, reduction: Reduction | None = None
    ) -> Array:
        """Score each pair.

        Args:
            first: `[batch, features]`.
            second: The same shape.
            targets: `[batch]`: 1 for a similar pair, and -1 for a dissimilar one.
            reduction: Takes the place of the config's, for this call.
        """
        name = "CosineEmbeddingLoss"
        first, second = floats(name, first=first, second=second)
        targets = operand(name, targets, NUMBERS, "targets")
        check_rank(name, "first", first, "...", "features")
        check_shape(name, "second", second, first.shape)
        check_shape(name, "targets", targets, first.shape[:-1])
        is_valid = is_sign(self, targets)
        cosine = ops.cosine_similarity(upcast_op(first), upcast_op(second), -1)[..., 0]
        losses = ops.mask_where(ops.relu(cosine - self.margin), targets == 1, 1 - cosine)
        return reduced(self, nan_unless(is_valid, losses), reduction or self.reduction, first)


class CosineEmbeddingLossConfig(WeightlessConfig[CosineEmbeddingLoss]):
    """Builds a `CosineEmbeddingLoss`, to call as `loss(first, second, targets)`.

    Attributes:
        margin: The cosine up to which a dissimilar pair costs nothing.
        reduction: `"mean"`, `"sum"`, or `"none"` for a loss of `[batch]`.
    """

    margin: Annotated[float, Field(ge=-1, le=1)] = 0.0
    reduction: Reduction = "mean"


class TripletMarginLoss(Module):
    """Brings an anchor closer to a positive than to a negative, by a margin.

    The loss is `max(0, |anchor - positive| - |anchor - negative| + margin)` in the `p`-norm. It is
    PyTorch's with `eps=0`: the gradient at a distance of 0 is 0.
    """

    margin: float = 1.0
    p: float = 2.0

    def forward(
        self, anchor: Array, positive: Array, negative: Array, reduction: Reduction = "mean"
    ) -> Array:
        """Score each triplet.

        Args:
            anchor: `[batch, features]`.
            positive: The same shape: for each anchor, an embedding that is like it.
            negative: The same shape: one that is not.
            reduction: `"mean"`, `"sum"`, or `"none"` for a loss of `[batch]`.
        """
        name = "TripletMarginLoss"
        anchor, positive, negative = floats(
            name, anchor=anchor, positive=positive, negative=negative
        )
        check_rank(name, "anchor", anchor, "...", "features")
        check_shape(name, "positive", positive, anchor.shape)
        check_shape(name, "negative", negative, anchor.shape)
        near, far = (
            ops.vector_norm(upcast_op(anchor) - upcast_op(other), self.p, -1)[..., 0]
            for other in (positive, negative)
        )
        return reduced(self, ops.clamp_min(near - far + self.margin, 0), reduction, anchor)


class TripletMarginLossConfig(WeightlessConfig[TripletMarginLoss]):
    """Builds a `TripletMarginLoss`, to call as `loss(anchor, positive, negative)`.

    Attributes:
        margin: How much farther than the positive a negative must be to cost nothing.
        p: The degree of the distances' norm.
    """

    margin: NonNegativeFloat = 1.0
    p: PositiveFloat = 2.0
