"""Parameter groups."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import optax

from burnjax.core.errors import InputError, suggest

Patterns = str | tuple[str, ...]

NORMS_AND_BIASES = ("bias", "gamma", "beta", "*.bias", "*.gamma", "*.beta")


def groups(
    optimizers: Mapping[Patterns, optax.GradientTransformation],
) -> optax.GradientTransformation:
    """Make parameter groups: one optimizer that treats parts of `model.params()` differently.

    Each id goes to the first pattern that matches it, and tied weights go by their first id.
    `optim.NORMS_AND_BIASES` matches the weights that are usually not decayed. Clipping inside a
    group sees only that group. To clip all gradients together, use
    `optax.chain(optim.ClipByGlobalNorm(1.0).init(), optim.groups(...))`.

    Args:
        optimizers: An optax transformation for each glob, or tuple of globs.

    Returns:
        An optax transformation. Its `init` raises if an id has no group, or if a group other than
        `"*"` gets no id.

    >>> optimizer = optim.groups({"head.*": optax.sgd(1.0), "*": optax.sgd(0.5)})
    >>> grads = {"body.weight": jnp.ones(2), "head.weight": jnp.ones(2)}
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
    >>> updates["body.weight"].tolist(), updates["head.weight"].tolist()
    ([-0.5, -0.5], [-1.0, -1.0])
    """
    for patterns, optimizer in optimizers.items():
        is_text = isinstance(patterns, str | tuple) and all(isinstance(x, str) for x in patterns)
        if not is_text or not hasattr(optimizer, "update"):
            raise TypeError(
                f"groups got {patterns!r}: {optimizer!r:.60}, but expected a glob or a tuple of "
                "globs, and an optax transformation such as optim.AdamWConfig().init(1e-3)."
            )
    keys = list(optimizers)

    def label(params: Any) -> dict[str, str]:
        if not isinstance(params, Mapping) or not all(isinstance(id, str) for id in params):
            raise TypeError(
                f"groups got a {type(params).__name__}, but expected arrays by id: model.params()."
            )
        return {id: str(number) for id, number in assign(list(params), keys).items()}

    by_number = {str(number): optimizer for number, optimizer in enumerate(optimizers.values())}
    return optax.partition(by_number, label)


def matches(id: str, patterns: Patterns) -> bool:
    return any(
        fnmatchcase(id, each) for each in ([patterns] if isinstance(patterns, str) else patterns)
    )


def assign(ids: list[str], keys: list[Patterns]) -> dict[str, int]:
    """Return the number of each id's group."""
    numbers = {id: next((at for at, key in enumerate(keys) if matches(id, key)), -1) for id in ids}
    for number, key in enumerate(keys):
        if number not in numbers.values() and key != "*":
            advice = suggest(key, ids)
            if any(matches(id, key) for id in ids):
                advice = "Earlier groups take all that it matches: put it before them."
            elif any(id.startswith(f"{key}.") for id in ids):
                advice = f"Did you mean '{key}.*'?"
            raise InputError(f"The group {key!r} gets none of the trainable ids. {advice}")
    for id, number in numbers.items():
        if number < 0:
            raise InputError(f"No group matches {id!r}. End with the pattern '*', or freeze it.")
    return numbers
