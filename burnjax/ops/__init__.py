"""Pure functions over `jax.Array`, with Burn's names and hand-written backward rules."""

from burnjax.ops.activation import gelu, log_softmax, relu, softmax
from burnjax.ops.convolution import conv2d
from burnjax.ops.losses import cross_entropy
from burnjax.ops.noise import dropout
from burnjax.ops.normalization import batch_norm
from burnjax.ops.placement import device, to_device
from burnjax.ops.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from burnjax.ops.products import linear
from burnjax.ops.reduction import mean, sum
from burnjax.ops.shape import flatten, reshape

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "device",
    "dropout",
    "flatten",
    "gelu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mean",
    "relu",
    "reshape",
    "softmax",
    "sum",
    "to_device",
]
