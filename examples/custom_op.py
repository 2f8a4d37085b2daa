"""Add an op with a backward rule of its own, and check the rule."""

import jax
import jax.numpy as jnp
import numpy as np

from burnjax import testing


def plain_snake(x: jax.Array, frequency: jax.Array) -> jax.Array:
    """The periodic activation `x + sin²(f x) / f`, with one frequency for each column."""
    return x + jnp.sin(frequency[None] * x) ** 2 / frequency[None]


snake = jax.custom_vjp(plain_snake)


def snake_forward(x, frequency):
    return plain_snake(x, frequency), (x, frequency[None])  # Keep the inputs, and no sines.


def snake_backward(saved, dy):
    x, frequency = saved
    wave = jnp.sin(2 * frequency * x)
    dfrequency = dy * (x * wave - jnp.sin(frequency * x) ** 2 / frequency) / frequency
    return dy * (1 + wave), dfrequency.sum(0)  # Each frequency served every row.


snake.defvjp(snake_forward, snake_backward)


def main() -> float:
    x = np.random.default_rng(0).normal(size=(4, 3))
    testing.check_gradients(snake, x, np.array([0.5, 1, 2]), reference=plain_snake)
    return float(jax.grad(lambda x: snake(x, jnp.ones(1)).sum())(jnp.ones((1, 1)))[0, 0])


if __name__ == "__main__":
    print(f"The rule is right, and the slope at 1 is {main():.4f}.")
