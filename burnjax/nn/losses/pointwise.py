"""What the losses that compare two arrays value by value share."""

import abc
from typing import get_args

import jax.numpy as jnp
from jax import Array

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_choice, operand, require
from burnjax._utils.padding import padding_of
from burnjax.core import Module
from burnjax.ops._internal import Reduction, autocast_float32, upcast_op


def reduced(
    loss: Module,
    losses: Array,
    reduction: Reduction,
    output: Array,
    is_padding: Array | None = None,
) -> Array:
    """Reduce the losses, to the dtype of the `output` that they score."""
    check_choice(type(loss).__name__, "reduction", reduction, get_args(Reduction))
    losses = filled(losses, is_padding, 0)
    if reduction == "mean" and is_padding is not None:
        count = jnp.broadcast_to(~is_padding, losses.shape).sum()
        losses = ops.sum(losses) / count.clip(1).astype(losses.dtype)
    elif reduction != "none":
        losses = ops.sum(losses) if reduction == "sum" or losses.size == 0 else ops.mean(losses)
    return ops.cast(losses, autocast_float32(output).dtype)


def filled(x: Array, is_padding: Array | None, value: float) -> Array:
    """Replace the padding, which may be NaN or otherwise invalid, and so spoil a gradient."""
    return x if is_padding is None else ops.mask_fill(x, is_padding, value)


def is_sign(loss: Module, targets: Array) -> Array:
    """Check for targets of 1 or -1, and say which are, for `nan_unless`."""
    is_valid, expected = abs(targets) == 1, "1 or -1. For 1 or 0, pass 2 * targets - 1"
    require(type(loss).__name__, "targets", targets, is_valid, expected)
    return is_valid


class PointwiseLoss(Module):
    @abc.abstractmethod
    def _losses(self, output: Array, targets: Array) -> Array: ...

    def forward(self, output: Array, targets: Array, reduction: Reduction = "mean") -> Array:
        """Compare `output` with `targets`, value by value.

        Args:
            output: Floats of any shape.
            targets: The same shape. Shapes never broadcast. The padding of a
                `data.PaddingBatcher` counts nowhere.
            reduction: `"mean"`, `"sum"`, or `"none"` for a loss of that shape.
        """
        name, is_padding = type(self).__name__, padding_of(targets)
        output, targets = operand(name, output, FLOATS, "output"), operand(name, targets)
        if output.shape != targets.shape:
            raise ValueError(
                f"{name} got output of shape {output.shape} and targets of shape {targets.shape}, "
                "but expected the same shape. Reshape one, so that they do not broadcast."
            )
        wide = filled(upcast_op(output), is_padding, 0.5)  # Every loss takes these two values.
        losses = self._losses(wide, filled(ops.cast(targets, wide.dtype), is_padding, 1))
        return reduced(self, losses, reduction, output, is_padding)
