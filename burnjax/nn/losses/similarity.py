"""A loss on pairs of embeddings."""

from typing import Annotated

from jax import Array
from pydantic import Field

from burnjax import ops
from burnjax._utils.checks import NUMBERS, check_rank, check_shape, floats, operand
from burnjax.core import Config, Module
from burnjax.nn.checks import nan_unless, require
from burnjax.nn.losses.pointwise import reduced
from burnjax.ops.nn.cross_entropy import Reduction
from burnjax.ops.tensor.reduction import upcast_op


class CosineEmbeddingLoss(Module):
    """`1 - cos` for a pair whose target is 1, and `max(0, cos - margin)` for a target of -1."""

    margin: float = 0.0
    reduction: Reduction = "mean"

    def forward(
        self, first: Array, second: Array, targets: Array, reduction: Reduction | None = None
    ) -> Array:
        """Score two `[batch, features]` against `[batch]`. `reduction` overrules the config's."""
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
        return reduced(self, nan_unless(is_valid, losses), reduction or self.reduction, first.dtype)


class CosineEmbeddingLossConfig(Config):
    margin: Annotated[float, Field(ge=-1, le=1)] = 0.0
    reduction: Reduction = "mean"

    def init(self) -> CosineEmbeddingLoss:
        return CosineEmbeddingLoss(self.margin, self.reduction)
