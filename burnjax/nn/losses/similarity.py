"""Similarity losses."""

from typing import Annotated

from jax import Array
from pydantic import Field

from burnjax import ops
from burnjax._utils.checks import NUMBERS, check_rank, check_shape, floats, operand, require
from burnjax.core import Config, Module
from burnjax.nn.checks import nan_unless
from burnjax.nn.losses.pointwise import reduced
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
        is_valid = abs(targets) == 1
        require(name, "targets", targets, is_valid, "1 or -1. For 1 or 0, pass 2 * targets - 1")
        cosine = ops.cosine_similarity(upcast_op(first), upcast_op(second), -1)[..., 0]
        losses = ops.mask_where(ops.relu(cosine - self.margin), targets == 1, 1 - cosine)
        return reduced(self, nan_unless(is_valid, losses), reduction or self.reduction, first)


class CosineEmbeddingLossConfig(Config):
    """Builds a `CosineEmbeddingLoss`.

    Attributes:
        margin: The cosine up to which a dissimilar pair costs nothing.
        reduction: `"mean"`, `"sum"`, or `"none"` for a loss of `[batch]`.
    """

    margin: Annotated[float, Field(ge=-1, le=1)] = 0.0
    reduction: Reduction = "mean"

    def init(self) -> CosineEmbeddingLoss:
        """Return the loss, to call as `loss(first, second, targets)`."""
        return CosineEmbeddingLoss(self.margin, self.reduction)
