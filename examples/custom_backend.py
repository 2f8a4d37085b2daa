"""Add a backend whose matrix products lose less to rounding.

Run the whole op suite on it with `pytest examples/custom_backend.py`.
"""

import jax
import jax.numpy as jnp

import burnjax as bj
from burnjax import ops, testing


class Compensated(bj.Backend):
    """Replaces one kernel. Linear layers, attention and their gradients all go through it."""

    def matmul(self, x: jax.Array, y: jax.Array) -> jax.Array:
        def add_term(state):
            k, total, lost = state
            term = x[..., :, k, None] * y[..., None, k, :]
            new = total + term
            # Neumaier's summation: keep what rounding took from the smaller of the two.
            lost += jnp.where(abs(total) >= abs(term), total - new + term, term - new + total)
            return k + 1, new, lost

        zeros = x[..., :0] @ y[..., :0, :]
        if x.shape[-1] == 0:
            return zeros
        _, total, lost = jax.lax.while_loop(
            lambda state: state[0] < x.shape[-1], add_term, (0, zeros, zeros)
        )
        return total + lost


# JAX cannot differentiate a while_loop in reverse. Autodiff's rules never ask it to.
BACKEND = bj.Autodiff(Compensated())

TestCompensated = testing.test_all(BACKEND)


def main() -> float:
    terms = jnp.array([[1, 1e9, 1, -1e9]]).T
    with bj.backend(BACKEND):
        gradient = jax.grad(lambda w: ops.sum(ops.matmul(terms, w)))(jnp.ones((1, 1)))
    return float(gradient[0, 0])


if __name__ == "__main__":
    print(f"In float32, the gradient 1 + 1e9 + 1 - 1e9 is {main()}.")
