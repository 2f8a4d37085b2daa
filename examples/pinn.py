"""Solve the heat equation with a physics-informed neural network (PINN), from no data.

The loss holds second derivatives, so training differentiates the hand-written rules three times.
"""

import jax
import jax.numpy as jnp
import numpy as np

from burnjax import nn, optim, train

DIFFUSIVITY = 0.1


def exact(points: np.ndarray) -> np.ndarray:
    """The temperature at `(x, t)` of a rod that starts as `sin(πx)`, with its ends held at 0."""
    x, t = points.T
    return np.sin(np.pi * x) * np.exp(-DIFFUSIVITY * np.pi**2 * t)


def physics_loss(model: nn.Sequential, points: jax.Array) -> train.Output:
    def u(x, t):
        return model(jnp.stack([x, t]))[0]

    def squared_residuals(x, t):
        # jax.hessian works too. jax.jacfwd(u) and jax.jvp(u) need bj.backend("reference").
        u_t, u_xx = jax.grad(u, 1)(x, t), jax.grad(jax.grad(u))(x, t)
        initial, boundary = u(x, 0.0) - jnp.sin(jnp.pi * x), u(jnp.round(x), t)
        return (u_t - DIFFUSIVITY * u_xx) ** 2 + initial**2 + boundary**2

    return train.Output(jax.vmap(squared_residuals)(*points.T))


def main(epochs: int = 50) -> float:
    """Return the relative L2 error against the exact solution, at new points."""
    keys = jax.random.split(jax.random.key(0), 3)
    model = nn.Sequential(
        nn.LinearConfig(2, 32).init(keys[0]),
        nn.Tanh(),
        nn.LinearConfig(32, 32).init(keys[1]),
        nn.Tanh(),
        nn.LinearConfig(32, 1).init(keys[2]),
    )
    rng = np.random.default_rng(0)
    batches = list(rng.random((20, 64, 2)))  # Collocation points in the unit square.
    schedule = optim.CosineAnnealingLrSchedulerConfig(0.02, epochs * len(batches)).init()
    learner = train.Learner(physics_loss, optim.AdamConfig().init(schedule), epochs=epochs)
    model = learner.fit(model, batches).model

    points = rng.random((1000, 2))
    errors = np.asarray(model(points))[:, 0] - exact(points)
    return float(np.linalg.norm(errors) / np.linalg.norm(exact(points)))


if __name__ == "__main__":
    print(f"The solution is off by {main():.2%}.")
