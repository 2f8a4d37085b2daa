"""Fit a noisy curve that has outliers, with a Sequential, the Huber loss and parameter groups."""

import jax
import numpy as np
import optax

from burnjax import nn, optim


def curve(x: np.ndarray) -> np.ndarray:
    return np.sin(3 * x[:, :1]) + x[:, 1:] ** 2


def main(steps: int = 2000) -> float:
    """Return the share of the curve's variance that the model explains."""
    keys = jax.random.split(jax.random.key(0), 3)
    model = nn.Sequential(
        nn.LinearConfig(2, 32).init(keys[0]),
        nn.Gelu(),
        nn.LinearConfig(32, 32).init(keys[1]),
        nn.Gelu(),
        nn.LinearConfig(32, 1).init(keys[2]),
    )
    loss = nn.HuberLossConfig(0.5).init()
    schedule = optim.CosineAnnealingLrSchedulerConfig(0.02, steps, warmup_steps=20).init()
    optimizer = optim.groups(
        {
            optim.NORMS_AND_BIASES: optim.AdamWConfig(weight_decay=0).init(schedule),
            "*": optim.AdamWConfig(weight_decay=0.01).init(schedule),
        }
    )

    @jax.jit
    def step(params, optimizer_state, x, y):
        grads = jax.grad(lambda params: loss(model.with_params(params)(x), y))(params)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    rng = np.random.default_rng(0)
    params, optimizer_state = model.params(), optimizer.init(model.params())
    for _ in range(steps):
        x = rng.uniform(-1, 1, (64, 2))
        noise = 0.05 * rng.standard_cauchy((64, 1))
        params, optimizer_state = step(params, optimizer_state, x, curve(x) + noise)

    x = rng.uniform(-1, 1, (1000, 2))
    errors = np.asarray(model.with_params(params)(x)) - curve(x)
    return float(1 - np.mean(errors**2) / curve(x).var())


if __name__ == "__main__":
    print(f"R² on new points: {main():.4f}")
