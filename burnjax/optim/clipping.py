"""Limits on the gradient. Each config's `init` also serves in front of any optax optimizer."""

from typing import Annotated, Literal

import jax
import optax
from pydantic import PositiveFloat

from burnjax.core import Config
from burnjax.core.config import chosen_by_kind
from burnjax.core.dtypes import upcast


class ClipByValue(Config):
    """Clamps each value of the gradient to `±threshold`."""

    threshold: PositiveFloat
    kind: Literal["value"] = "value"

    def init(self) -> optax.GradientTransformation:
        return optax.clip(self.threshold)


class ClipByNorm(Config):
    """Scales each array's gradient down to a length of `threshold`. This is Burn's `Norm`."""

    threshold: PositiveFloat
    kind: Literal["norm"] = "norm"

    def init(self) -> optax.GradientTransformation:
        return optax.stateless_with_tree_map(lambda grad, _: _shortened(grad, self.threshold))


class ClipByGlobalNorm(Config):
    """Scales all gradients alike, down to a joint length of `threshold`, as PyTorch does."""

    threshold: PositiveFloat
    kind: Literal["global_norm"] = "global_norm"

    def init(self) -> optax.GradientTransformation:
        return optax.stateless(lambda grads, _: _shortened(grads, self.threshold))


def _shortened(grads: optax.Updates, threshold: float) -> optax.Updates:
    # In 16 bits the sum of squares would overflow, and turn every gradient into 0.
    wide, _ = optax.clip_by_global_norm(threshold).update(jax.tree.map(upcast, grads), ())
    return jax.tree.map(lambda new, old: new.astype(old.dtype), wide, grads)


_Configs = ClipByValue | ClipByNorm | ClipByGlobalNorm
Clipping = Annotated[_Configs, chosen_by_kind(_Configs)]
