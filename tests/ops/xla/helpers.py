import functools

import burnjax as bj
from burnjax import extend
from burnjax.testing.assertions import value_and_gradients

IN_JNP = extend.XlaBackend(forbid="*native")  # As on a machine without a compiler.


def forcing(*names):
    """A backend on which small calls reach these algorithms, and take several blocks."""
    return bj.Autodiff(extend.XlaBackend(force=names, forbid="*native", max_block_size=2))


def choices(function, *inputs, platform="cpu", backend=None):
    """The algorithm of each kernel that `function` and its gradients call, by default in jnp."""
    both = functools.partial(value_and_gradients, function)
    found = (backend or IN_JNP).explain(both, *inputs, platform=platform)
    return {choice.kernel: choice.algorithm for choice in found}
