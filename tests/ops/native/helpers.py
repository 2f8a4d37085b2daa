import jax
import numpy as np

import burnjax as bj
from burnjax import extend
from burnjax.testing.assertions import compiled


def with_gradients(function):
    """The results, and the gradients under cotangents that are the same in any dtype."""

    def run(*inputs):
        outputs, backward = jax.vjp(function, *inputs)
        rng = np.random.default_rng(1)
        draw = lambda x: rng.standard_normal(x.shape, np.float32).astype(x.dtype)  # noqa: E731
        return jax.tree.leaves((outputs, backward(jax.tree.map(draw, outputs))))

    return run


def natively(case):
    with bj.backend(bj.Autodiff(extend.XlaBackend(force=case.force))):
        lowered = compiled(with_gradients(case.function)).lower(*case.inputs)
    assert "@burnjax_" in lowered.as_text()
    return list(map(np.asarray, lowered.compile()(*case.inputs)))


def in_float64(case, backend="reference"):
    with jax.enable_x64(True), bj.backend(backend):
        inputs = (x.astype(np.float64) for x in case.inputs)
        return list(map(np.asarray, jax.jit(with_gradients(case.function))(*inputs)))
