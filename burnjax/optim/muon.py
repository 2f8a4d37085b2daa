"""Muon."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from pydantic import PositiveFloat, PositiveInt

from burnjax._utils.logging import logger
from burnjax.core.layouts import Layout, ids_of_leaves
from burnjax.optim.base import OptimizerConfig, Steps, Transformation, WeightDecay, decay
from burnjax.optim.norm import global_norm
from burnjax.optim.sgd import Momentum, MomentumConfig


class MuonState(struct.PyTreeNode):
    layouts: tuple[Layout | None, ...] = struct.field(pytree_node=False)  # Of each leaf.


def without_layouts(state: optax.OptState) -> optax.OptState:
    """Return an optimizer's state in which any Muon takes every weight as `[outputs, rest]`."""

    def plain(part: Any) -> Any:
        return MuonState((None,) * len(part.layouts)) if isinstance(part, MuonState) else part

    return jax.tree.map(plain, state, is_leaf=lambda part: isinstance(part, MuonState))


class MuonConfig(OptimizerConfig):
    """Muon: momentum that is orthogonalized by Newton-Schulz steps, for matrices.

        p = p * (1 - lr * weight_decay) - lr * k * orthogonalize(momentum)

    A convolution's kernel counts as the matrix `[shape[0], rest]`, and layers that are stacked for
    `scan` have a matrix each. Vectors, such as biases, need another optimizer: see `optim.groups`.

    The ids of `model.params()` tell `init` which dim has a weight's outputs, so a layer trains
    alike in any layout. Any other array counts as `[outputs, inputs]`, as in PyTorch.

    Attributes:
        momentum: The momentum to orthogonalize. A bare number has no dampening, and is not
            Nesterov's.
        ns_coefficients: `(a, b, c)` of a Newton-Schulz step, `x = a * x + (b * G + c * G @ G) @ x`
            with `G = x @ x.T`.
        ns_steps: The number of Newton-Schulz steps.
        epsilon: The minimum of the norm by which a matrix is divided before those steps.
        adjust_lr_fn: `"original"` sets `k` to `sqrt(max(1, outputs / inputs))`.
            `"match_rms_adamw"` sets it to `0.2 * sqrt(max(outputs, inputs))`, for steps of AdamW's
            size.
        weight_decay: Decoupled: each step shrinks the weights by `lr` times this.
    """

    momentum: Momentum = MomentumConfig(momentum=0.95, dampening=0.0, nesterov=True)
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    ns_steps: PositiveInt = 5
    epsilon: PositiveFloat = 1e-7
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original"
    weight_decay: WeightDecay | None = None

    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps:
        def init(params: Any) -> MuonState:
            _check_matrices(params)
            ids = list(ids_of_leaves(params))
            self._warn_of_plain_ids(ids, jax.tree.leaves(params))
            return MuonState(tuple(getattr(id, "layout", None) for id in ids))

        def update(directions: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            leaves, tree = jax.tree.flatten(directions)
            pairs = zip(leaves, state.layouts, strict=True)
            return jax.tree.unflatten(tree, [self._by_layout(*pair) for pair in pairs]), state

        return [
            self.momentum.init(),
            Transformation(init, update),
            *decay(self.weight_decay),
            optax.scale_by_learning_rate(lr),
        ]

    def _warn_of_plain_ids(self, ids: list[Any], weights: list[Array]) -> None:
        """They may also be those of another framework's model, so they are not refused."""
        for id, x in zip(ids, weights, strict=True):
            matters = x.ndim > 2 or (self.adjust_lr_fn == "original" and x.shape[0] != x.shape[1])
            if matters and type(id) is str and "weight" in id.split("."):
                logger.warning(
                    f"Muon takes {id!r} of shape {x.shape} as [outputs, inputs], since its key is "
                    "not from model.params(), whose keys tell each weight's layout. For a burnjax "
                    "model, give init model.with_params(params).params(), and build any labels or "
                    "masks from that dict's keys."
                )
                return

    def _by_layout(self, direction: Array, layout: Layout | None) -> Array:
        if layout is not None and direction.ndim > layout.ndim:
            return jax.vmap(lambda layer: self._by_layout(layer, layout))(direction)
        return self._orthogonalized(direction, layout is not None and layout.inputs_first)

    def _orthogonalized(self, direction: Array, inputs_first: bool) -> Array:
        x = direction.reshape(len(direction), -1)
        (rows, columns), (a, b, c) = x.shape, self.ns_coefficients
        x, norm = x.T if rows > columns else x, global_norm(x)
        x = jnp.where(norm.value < self.epsilon, x / self.epsilon, norm.normalize(x))
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        if self.adjust_lr_fn == "original":
            x *= math.sqrt(max(1, columns / rows if inputs_first else rows / columns))
        else:
            x *= 0.2 * math.sqrt(max(rows, columns))
        return (x.T if rows > columns else x).reshape(direction.shape)


def _check_matrices(params: Any) -> None:
    for path, weight in jax.tree.leaves_with_path(params):
        if weight.ndim < 2:
            raise ValueError(
                f"Muon got {jax.tree_util.keystr(path, simple=True)!r} of shape {weight.shape}, "
                "but expected matrices only. Send the rest elsewhere: "
                "optim.groups({'*weight': muon, '*': adamw})."
            )
