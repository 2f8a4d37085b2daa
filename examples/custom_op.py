"""Add ops with hand-written backward rules, as burnjax writes its own, and check the rules."""

import jax
import numpy as np

import burnjax as bj
from burnjax import extend, testing
from burnjax.extend import kernels


def snake_value(xp, x, frequency):
    """The periodic activation `x + sin²(f x) / f`. `xp` is the backend's array namespace."""
    return x + xp.sin(frequency * x) ** 2 / frequency


def snake_rule(xp, dy, x, frequency):
    wave = xp.sin(2 * frequency * x)
    dfrequency = (x * wave - xp.sin(frequency * x) ** 2 / frequency) / frequency
    return dy * (1 + wave), dy * dfrequency


# Broadcasting, promotion and 16-bit floats are taken care of.
snake = extend.elementwise_op("snake", snake_value, snake_rule)


def gram_forward(backend, x, scale):
    """`[rows, d]` to `scale * x.T @ x`. The product is the backend's own."""
    return scale * kernels.matmul(backend, x.T, x), x  # The output, and the residuals.


def gram_backward(backend, x, dy, scale):
    return (scale * kernels.matmul(backend, x, dy + dy.T),)  # One product, where JAX takes two.


# Any other op is a forward pass and a rule over kernels. Its options, like `scale`, are static.
gram = extend.Primitive("gram", gram_forward, gram_backward)


def main() -> float:
    x = np.random.default_rng(0).normal(size=(4, 3))
    for name in ("xla", "ndarray"):
        with bj.backend(name):
            testing.check_gradients(snake, x, np.array([0.5, 1, 2]))
            testing.check_gradients(lambda x: gram(x, scale=0.25), x)
    return float(jax.grad(snake)(1.0, 1.0))


if __name__ == "__main__":
    print(f"The rules are right, and the snake's slope at 1 is {main():.4f}.")
