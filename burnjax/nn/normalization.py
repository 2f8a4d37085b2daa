"""Normalization layers."""

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat, PositiveInt

from burnjax import ops
from burnjax.core import Config, Module, Param, State
from burnjax.core.config import Fraction
from burnjax.core.scope import current_rows
from burnjax.ops.normalization import batch_norm_inference


class BatchNorm(Module):
    """Normalizes each channel of `[batch, channels, ...]`.

    In training it uses the statistics of the batch's real rows, and moves its running statistics
    towards them. After `valid()`, or when frozen, it uses the running statistics and keeps them.
    """

    gamma: Param
    beta: Param
    running_mean: State
    running_var: State  # Of the biased variance, as in Burn and unlike PyTorch.
    momentum: float = 0.1
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        gamma, beta = self.gamma.value, self.beta.value
        if not self.training or self._is_frozen():
            mean, variance = self.running_mean.value, self.running_var.value
            return batch_norm_inference(x, gamma, beta, mean, variance, self.epsilon)
        rows = current_rows()
        y, mean, variance = ops.batch_norm(x, gamma, beta, self.epsilon, rows=rows)
        # A batch without a real row has no statistics to learn from.
        momentum = jnp.where(x.size != 0 and (rows is None or rows.any()), self.momentum, 0)
        for running, batch in ((self.running_mean, mean), (self.running_var, variance)):
            running.update((1 - momentum) * running.value.astype(batch.dtype) + momentum * batch)
        return y

    def _is_frozen(self) -> bool:
        statistics_frozen = self.running_mean.frozen or self.running_var.frozen
        return statistics_frozen or (self.gamma.frozen and self.beta.frozen)


class BatchNormConfig(Config):
    """`momentum` is the weight of each new batch in the running statistics."""

    num_features: PositiveInt
    epsilon: PositiveFloat = 1e-5
    momentum: Fraction = 0.1

    def init(self) -> BatchNorm:
        def filled(value: float) -> Array:
            return jnp.full(self.num_features, value, jnp.float32)

        return BatchNorm(
            gamma=Param(filled(1)),
            beta=Param(filled(0)),
            running_mean=State(filled(0)),
            running_var=State(filled(1)),
            momentum=self.momentum,
            epsilon=self.epsilon,
        )
