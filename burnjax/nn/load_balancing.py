"""The load-balancing loss of a mixture of experts, and how a loss function gets it from a model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from burnjax._utils.checks import operand
from burnjax.core.scope import Captured, current_captured, current_rows

T = TypeVar("T")


class Routing(NamedTuple):
    """What a `Router` gives for each token.

    Attributes:
        probabilities: `[..., n_experts]`.
        experts: `[..., top_k]`: the numbers of the most probable, in order.
        weights: `[..., top_k]`: how much each of those counts in the output.
    """

    probabilities: Array
    experts: Array
    weights: Array


def load_balancing_loss(routings: Sequence[Routing], mask_pad: Array | None = None) -> Array:
    """Return the Switch Transformer's auxiliary loss, as transformers defines it.

        loss = n_experts * sum(share of tokens that choose e * mean probability of e, for each e)

    Both means run over the tokens of all layers together. Even routing gives `top_k`.

    Args:
        routings: Each layer's, for the same tokens and number of experts.
        mask_pad: In the shape of the tokens, and true at those to leave out.

    >>> even = nn.Routing(jnp.full((2, 2), 0.5), jnp.array([[0], [1]]), jnp.ones((2, 1)))
    >>> nn.load_balancing_loss([even]).item()
    1.0
    """
    if len(shapes := {each.probabilities.shape for each in routings}) != 1:
        raise ValueError(
            f"load_balancing_loss got probabilities of the shapes {list(shapes)}, but expected one "
            "shape. For unlike layers, call it for each."
        )
    ((*tokens, n_experts),) = shapes
    is_real = jnp.ones(tokens, bool)
    if mask_pad is not None:
        is_real = ~operand("load_balancing_loss", mask_pad, ("bool",), "mask_pad")
        if is_real.shape != tuple(tokens):
            raise ValueError(
                f"load_balancing_loss got mask_pad of shape {is_real.shape}, but expected that of "
                f"the routed tokens, {tuple(tokens)}."
            )

    def mean(layers: Sequence[Array]) -> Array:
        sums = [jnp.where(is_real[..., None], x, 0).reshape(-1, n_experts).sum(0) for x in layers]
        count = len(layers) * jnp.maximum(is_real.sum(), 1)
        return jnp.stack(sums).sum(0) / count.astype(sums[0].dtype)

    numbers = jnp.arange(n_experts).reshape(*[1] * (len(tokens) + 1), -1)
    is_chosen = [(x.experts[..., None] == numbers).any(-2) for x in routings]
    probabilities = mean([x.probabilities for x in routings])
    return n_experts * (mean([x.astype(probabilities.dtype) for x in is_chosen]) @ probabilities)


# A routing travels as an output of `capture` does, which `lift` takes out of a JAX transform.
# Its name holds its coefficient, which is static.
_PREFIX = "load balancing "
_numbers: ContextVar[Iterator[int] | None] = ContextVar("burnjax_routings", default=None)


def report_routing(routing: Routing, coefficient: float) -> None:
    if (numbers := _numbers.get()) is None or not coefficient:
        return
    try:
        current_captured().add(f"{_PREFIX}{next(numbers)} {coefficient}", routing)
    except RuntimeError:
        raise RuntimeError(
            "The load-balancing loss cannot leave the JAX transform that calls a router. Use "
            "`burnjax.lift(transform, block, x)`, a Python loop in place of a scan, or "
            "load_balancing=0."
        ) from None


def auxiliary_loss(
    function: Callable[[], T], mask_pad: Array | None = None
) -> tuple[T, Array | None]:
    """Call `function()`, and return its result and the loss that the layers in it ask to add.

    That is the `load_balancing_loss` of the routers that it calls, times their `load_balancing`.
    It is None if none asks for any. Rows that only fill up a Learner's batch count nowhere.

    Args:
        function: Runs a model.
        mask_pad: `[batch, steps]`, true at padding.

    >>> layer = nn.MixtureOfExpertsConfig(4, 8, top_k=8, load_balancing=0.5).init(key)
    >>> y, loss = nn.auxiliary_loss(lambda: layer(jnp.ones((2, 3, 4))))
    >>> round(loss.item(), 3)
    4.0
    """
    outer, token = current_captured(), _numbers.set(itertools.count())
    try:
        with Captured().opened() as captured:
            result = function()
    finally:
        _numbers.reset(token)
    alike: dict[tuple[float, tuple[int, ...]], list[Routing]] = {}
    for name, output in captured.outputs.items():
        if name.startswith(_PREFIX):
            kind = float(name.split()[-1]), output.probabilities.shape
            alike.setdefault(kind, []).append(output)
        else:
            outer.add(name, output)
    losses = [
        coefficient * load_balancing_loss(routings, _left_out(mask_pad, shape[:-1]))
        for (coefficient, shape), routings in alike.items()
    ]
    return result, jnp.stack(losses).sum() if losses else None


def _left_out(mask_pad: Array | None, tokens: tuple[int, ...]) -> Array:
    """Return the padding and the filler rows, for tokens that a model may have flattened."""
    mask = jnp.zeros(tokens, bool) if mask_pad is None else jnp.asarray(mask_pad)
    if (rows := current_rows()) is not None and rows.shape == mask.shape[:1]:
        mask |= ~rows.reshape(-1, *[1] * (mask.ndim - 1))
    return mask.ravel() if len(tokens) == 1 else mask
