"""Group relative policy optimization."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax._utils.checks import scalar
from burnjax.core import Module
from burnjax.train.next_token import TokenBatch, check_language_model
from burnjax.train.output import Output
from burnjax.train.post_training.reference import REFERENCE_KEY, given_log_probs, reference_of


def grpo(
    model: Any,
    batch: Mapping[str, Any],
    *,
    beta: float = 0.04,
    epsilon: float = 0.2,
    temperature: float = 1.0,
    reference: Module | None = None,
) -> Output:
    """Group relative policy optimization: the clipped policy gradient, with a KL penalty.

    Every token of the completions counts the same, as in TRL's default loss. The extras are means
    over the completions: `length`, `reward`, and unless `beta` is 0, `kl` for each token.

    Args:
        model: As for `language_modelling`.
        batch: From a `Rollout`. Or a dict for `language_modelling` whose `labels` hide the prompts,
            with `[batch]` `advantages`, and perhaps `rewards`. If the model has changed since it
            sampled them, add the sampler's `token_log_probs` as `old_log_probs`.
        beta: The weight of the KL divergence from the reference. With 0, none is needed.
        epsilon: The ratio of the new to the old probability is clipped to `1 ± epsilon`.
        temperature: That at which the completions were sampled.
        reference: By default, the batch's `ref_log_probs`, from `token_log_probs`. Without those,
            the model without its adapters.
    """
    check_language_model("grpo", model)
    scalar("grpo", "beta", beta, 0)
    scalar("grpo", "epsilon", epsilon, 0)
    scalar("grpo", "temperature", temperature, math.ulp(0))
    tokens = TokenBatch.of("grpo", batch)
    advantages = _advantages(batch, tokens)
    new = tokens.log_probs(model, temperature)
    old = lax.stop_gradient(new)
    if "old_log_probs" in batch:
        old = jnp.where(tokens.is_scored, given_log_probs("grpo", batch, "old_log_probs"), 0)
    ratio = jnp.exp(new - old)
    losses = -jnp.minimum(ratio * advantages, ratio.clip(1 - epsilon, 1 + epsilon) * advantages)

    by_token = {}
    if beta:
        if reference is None and REFERENCE_KEY in batch:
            before = given_log_probs("grpo", batch, REFERENCE_KEY)
        else:
            before = tokens.log_probs(reference_of("grpo", model, reference), temperature)
        gap = jnp.where(tokens.is_scored, before - new, 0)
        # The ratio makes the gradient, and not only the value, an unbiased estimate of the KL's.
        by_token["kl"] = (jnp.expm1(gap) - gap) * ratio
        losses += beta * by_token["kl"]

    # A row weighs as much as it has completions, so that the extras are their means.
    lengths = tokens.sum_by_document(tokens.is_scored.astype(losses.dtype))
    completions = (lengths > 0).sum(1)
    count = jnp.maximum(completions, 1)
    mean_length = batch.get("mean_length", lengths.sum() / jnp.maximum(completions.sum(), 1))

    def mean(values: Array) -> Array:
        total = jnp.where(tokens.is_scored, values, 0).sum(1)
        return total / count / jnp.maximum(mean_length, 1)

    extras = {"reward": batch["rewards"]} if "rewards" in batch else {}
    extras |= {"length": lengths.sum(1) / count} | {name: mean(x) for name, x in by_token.items()}
    return Output(mean(losses), weight=completions, extras=extras)


def _advantages(batch: Any, tokens: TokenBatch) -> Array:
    """Return that of each step's completion."""
    given, shape = (
        batch.get("advantages") if isinstance(batch, Mapping) else None,
        tokens.tokens.shape,
    )
    if given is None or given.shape not in (shape, shape[:1]):
        found = "no advantages" if given is None else f"advantages of shape {given.shape}"
        raise ValueError(
            f"grpo got {found}, but expected one for each row or token: {shape[:1]} or {shape}. To "
            "sample and score completions, give the Learner a train.Rollout."
        )
    return given[:, None] if given.ndim == 1 else jnp.roll(given, -1, 1)
