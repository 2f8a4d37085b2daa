"""Gradient clipping."""

import abc
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import PositiveFloat

from burnjax.core import Config
from burnjax.core.config import chosen_by_kind
from burnjax.core.dtypes import upcast
from burnjax.optim.norm import global_norm


class _Clip(Config):
    """A limit on the gradient.

    Attributes:
        kind: Names this form of clipping in a config file.
    """

    @abc.abstractmethod
    def init(self) -> optax.GradientTransformation:
        """Return an optax transformation, to chain in front of any optimizer."""


class ClipByValue(_Clip):
    """Clamps each value of the gradient. PyTorch's `clip_grad_value_`.

    Attributes:
        threshold: The maximum absolute value.
    """

    threshold: PositiveFloat
    kind: Literal["value"] = "value"

    def init(self) -> optax.GradientTransformation:
        return optax.clip(self.threshold)


class ClipByNorm(_Clip):
    """Scales down each array's gradient on its own, if its L2 norm is too large. Burn's `Norm`.

    Attributes:
        threshold: The maximum norm of one array's gradient.
    """

    threshold: PositiveFloat
    kind: Literal["norm"] = "norm"

    def init(self) -> optax.GradientTransformation:
        return optax.stateless_with_tree_map(lambda grad, _: _clip_norm(grad, self.threshold))


class ClipByGlobalNorm(_Clip):
    """Scales down all gradients alike, if their joint L2 norm is too large.

    This is PyTorch's `clip_grad_norm_`.

    Attributes:
        threshold: The maximum norm of all gradients together.

    >>> config = optim.SgdConfig(gradient_clipping=optim.ClipByGlobalNorm(1.0))
    >>> optimizer, grads = config.init(1.0), {"w": jnp.array([3.0, 4.0])}
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
    >>> [round(x, 3) for x in updates["w"].tolist()]
    [-0.6, -0.8]
    """

    threshold: PositiveFloat
    kind: Literal["global_norm"] = "global_norm"

    def init(self) -> optax.GradientTransformation:
        return optax.stateless(lambda grads, _: _clip_norm(grads, self.threshold))


def _clip_norm(grads: optax.Updates, threshold: float) -> optax.Updates:
    norm = global_norm(grads)

    def clipped(grad: Array) -> Array:
        shrunk = norm.normalize(upcast(grad)) * threshold
        return jnp.where(norm.value < threshold, grad, shrunk.astype(grad.dtype))

    return jax.tree.map(clipped, grads)


_Configs = ClipByValue | ClipByNorm | ClipByGlobalNorm
Clipping = Annotated[_Configs, chosen_by_kind(_Configs)]
