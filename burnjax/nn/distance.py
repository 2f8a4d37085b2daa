"""Distances."""

from jax import Array
from pydantic import NonNegativeFloat

from burnjax import ops
from burnjax._utils.checks import broadcast_shape, floats
from burnjax.core import Module
from burnjax.nn.config import WeightlessConfig
from burnjax.ops._internal import autocast_float32, upcast_op


class PairwiseDistance(Module):
    """The distance between paired vectors: the `p`-norm of `first - second + eps`.

    >>> nn.PairwiseDistanceConfig(eps=0).init()(jnp.array([[3.0, 4.0]]), jnp.zeros(2)).tolist()
    [5.0]
    """

    p: float = 2.0
    eps: float = 1e-6

    def forward(self, first: Array, second: Array) -> Array:
        """Return `[...]` for two arrays of `[..., features]`, which broadcast."""
        first, second = floats("PairwiseDistance", first=first, second=second)
        broadcast_shape("PairwiseDistance", first, second)
        difference = ops.add_scalar(ops.sub(upcast_op(first), upcast_op(second)), self.eps)
        distances = ops.squeeze_dim(ops.vector_norm(difference, self.p, -1), -1)
        return ops.cast(distances, autocast_float32(first).dtype)


class PairwiseDistanceConfig(WeightlessConfig[PairwiseDistance]):
    """Builds a `PairwiseDistance`.

    Attributes:
        p: The norm's degree: 1 for the Manhattan distance, and 2 for the Euclidean one.
        eps: Added to each difference, as in PyTorch. The gradient at a distance of 0 is 0 without.
    """

    p: NonNegativeFloat = 2.0
    eps: NonNegativeFloat = 1e-6
