"""Adam, AdamW and Adan."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat

from burnjax.core.config import FractionBelowOne
from burnjax.optim.base import (
    OptimizerConfig,
    Steps,
    Transformation,
    WeightDecay,
    clip,
    decay,
    divide_by_sqrt,
    lr_at,
)
from burnjax.optim.clipping import Clipping


class _AdamOptions(OptimizerConfig):
    """What Adam and AdamW share.

    Attributes:
        beta_1: The decay of `m`, the moving average of the gradient.
        beta_2: The decay of `v`, the moving average of its square.
        epsilon: Added to `sqrt(v)`. PyTorch's default is 1e-8.
        amsgrad: AMSGrad: use the largest `v` so far, taken before the bias correction.
    """

    beta_1: FractionBelowOne = 0.9
    beta_2: FractionBelowOne = 0.999
    epsilon: PositiveFloat = 1e-5
    amsgrad: bool = False
    grad_clipping: Clipping | None = None

    def _direction(self) -> Transformation:
        adam = optax.scale_by_adam(self.beta_1, self.beta_2, self.epsilon)
        if not self.amsgrad:
            return adam

        # optax's own takes the maximum after the bias correction, and Burn before it.
        def update(grads: Any, state: Any, params: Any = None) -> Any:
            _, moments = adam.update(grads, state[0])
            max_nu = jax.tree.map(jnp.maximum, state[1], moments.nu)
            m = optax.tree.bias_correction(moments.mu, self.beta_1, moments.count)
            v = optax.tree.bias_correction(max_nu, self.beta_2, moments.count)
            return divide_by_sqrt(m, v, self.epsilon), (moments, max_nu)

        return Transformation(
            lambda params: (adam.init(params), optax.tree.zeros_like(params)), update
        )


class AdamConfig(_AdamOptions):
    """Adam: `p -= lr * m / (sqrt(v) + epsilon)`.

    `m` and `v` are the bias-corrected moving averages of the gradient and of its square.

    >>> optimizer, params = optim.AdamConfig().init(0.1), {"w": jnp.array([1.0, 3.0])}
    >>> grads = {"w": jnp.array([5.0, -5.0])}
    >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
    >>> [round(x, 3) for x in optax.apply_updates(params, updates)["w"].tolist()]
    [0.9, 3.1]
    """

    weight_decay: WeightDecay | None = None

    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps:
        first = [*clip(self.grad_clipping), *decay(self.weight_decay)]
        return [*first, self._direction(), optax.scale_by_learning_rate(lr)]


class AdamWConfig(_AdamOptions):
    """AdamW: Adam with decoupled weight decay.

        p = p * (1 - lr * weight_decay) - lr * m / (sqrt(v) + epsilon)

    `m` and `v` are the bias-corrected moving averages of the gradient and of its square.

    Attributes:
        weight_decay: Each step shrinks the weights by `lr` times this. PyTorch's default is 0.01.
        cautious_weight_decay: Decay a weight only where `m` also pulls it towards zero.

    >>> optimizer, params = optim.AdamWConfig(weight_decay=0.5).init(0.1), {"w": jnp.ones(2)}
    >>> updates, state = optimizer.update({"w": jnp.zeros(2)}, optimizer.init(params), params)
    >>> [round(x, 3) for x in updates["w"].tolist()]  # Without a gradient, only the decay acts.
    [-0.05, -0.05]
    """

    weight_decay: NonNegativeFloat = 1e-4
    cautious_weight_decay: bool = False

    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps:
        def cautiously(direction: Array, weight: Array | None) -> Array:
            if weight is None:
                raise ValueError("AdamW needs the weights: call update(grads, state, params).")
            agrees = (weight >= 0) == (direction >= 0)
            return direction + jnp.where(agrees, self.weight_decay * weight, 0)

        return [
            *clip(self.grad_clipping),
            self._direction(),
            optax.stateless_with_tree_map(cautiously)
            if self.cautious_weight_decay
            else optax.add_decayed_weights(self.weight_decay),
            optax.scale_by_learning_rate(lr),
        ]


class _AdanState(NamedTuple):
    steps: Array
    previous: optax.Updates
    averages: tuple[optax.Updates, ...]


class AdanConfig(OptimizerConfig):
    """Adan: adaptive Nesterov momentum.

        u = (m + beta_2 * d) / (sqrt(n) + epsilon)
        p = (p - lr * u) / (1 + lr * weight_decay)

    `m`, `d` and `n` are the bias-corrected moving averages of the gradient `g`, of its change since
    the last step, and of `(g + beta_2 * change)²`.

    Attributes:
        beta_1: The decay of `m`.
        beta_2: The decay of `d`.
        beta_3: The decay of `n`.
        weight_decay: Each step divides the weights by `1 + lr * weight_decay`.
        no_prox: Multiply the weights by `1 - lr * weight_decay` instead, as AdamW does.
    """

    beta_1: FractionBelowOne = 0.98
    beta_2: FractionBelowOne = 0.92
    beta_3: FractionBelowOne = 0.99
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    no_prox: bool = False
    grad_clipping: Clipping | None = None

    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps:
        def shrunk(step: Array) -> Any:
            return lr_at(lr, step) / (1 + lr_at(lr, step) * self.weight_decay)

        return [
            *clip(self.grad_clipping),
            Transformation(self._start, self._update),
            optax.add_decayed_weights(self.weight_decay),
            optax.scale_by_learning_rate(lr if self.no_prox else shrunk),
        ]

    def _start(self, params: Any) -> _AdanState:
        previous, *averages = (optax.tree.zeros_like(params) for _ in range(4))
        return _AdanState(jnp.int32(0), previous, tuple(averages))

    def _update(self, grads: Any, state: _AdanState, params: Any = None) -> tuple[Any, _AdanState]:
        change = jax.tree.map(lambda g, old: (g - old) * (state.steps > 0), grads, state.previous)
        ahead = optax.tree.add_scale(grads, self.beta_2, change)
        betas, steps = (self.beta_1, self.beta_2, self.beta_3), optax.safe_increment(state.steps)
        terms, orders = (grads, change, ahead), (1, 1, 2)
        averages = tuple(map(optax.tree.update_moment, terms, state.averages, betas, orders))
        m, d, n = map(optax.tree.bias_correction, averages, betas, [steps] * 3)
        direction = divide_by_sqrt(optax.tree.add_scale(m, self.beta_2, d), n, self.epsilon)
        return direction, _AdanState(steps, grads, averages)
