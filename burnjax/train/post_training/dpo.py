"""Direct preference optimization."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax import ops
from burnjax._utils.checks import scalar
from burnjax.core import Module
from burnjax.train.next_token import TokenBatch, check_language_model, takes_segments
from burnjax.train.output import Output
from burnjax.train.post_training.reference import REFERENCE_KEY, given_log_probs, reference_of

SIDES = ("chosen", "rejected")


def dpo(
    model: Any, batch: Mapping[str, Any], *, beta: float = 0.1, reference: Module | None = None
) -> Output:
    """Direct preference optimization: `-log sigmoid(reward of chosen - reward of rejected)`.

    An answer's reward is `beta` times its log-probability, less that under the reference. The
    extras are `accuracy`, the share of pairs in which the chosen answer has the higher reward, and
    the means `margin`, `chosen_reward` and `rejected_reward`.

    Args:
        model: As for `language_modelling`.
        batch: `{"chosen": ..., "rejected": ...}`, each a dict for `language_modelling` whose
            `labels` hide the prompt. If they are packed, the documents at the same place in a row
            of each are a pair, and the row's loss is the mean over its pairs.
        beta: The lower it is, the further the model may move from the reference.
        reference: By default, each dict's `ref_log_probs`, from `token_log_probs`. Without those,
            the model without its adapters.
    """
    check_language_model("dpo", model)
    strength = scalar("dpo", "beta", beta, math.ulp(0))
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(x), Mapping) for x in SIDES):
        raise TypeError(
            f"dpo got the batch {batch!r:.60}, but expected a dict with a dict of input_ids and "
            "labels under each of 'chosen' and 'rejected'."
        )
    sides = [TokenBatch.of("dpo", batch[side]) for side in SIDES]
    if reference is None and all(REFERENCE_KEY in batch[side] for side in SIDES):
        before = [given_log_probs("dpo", batch[side], REFERENCE_KEY) for side in SIDES]
    else:
        before = _log_probs(reference_of("dpo", model, reference), *sides)

    width = min(side.tokens.shape[1] for side in sides)  # No row has more pairs than that.
    chosen, rejected = (
        strength * side.sum_by_document(jnp.where(side.is_scored, new - old, 0))[:, :width]
        for side, new, old in zip(sides, _log_probs(model, *sides), before, strict=True)
    )
    scored = sum(side.sum_by_document(side.is_scored.astype(int))[:, :width] for side in sides)
    is_pair = jnp.asarray(scored) > 0

    def mean(values: Array) -> Array:
        return jnp.where(is_pair, values, 0).sum(1) / jnp.maximum(is_pair.sum(1), 1)

    margin = chosen - rejected
    extras = {"accuracy": margin > 0, "margin": margin}
    extras |= {"chosen_reward": chosen, "rejected_reward": rejected}
    means = {name: mean(x.astype(margin.dtype)) for name, x in extras.items()}
    return Output(mean(-ops.log_sigmoid(margin)), weight=is_pair.sum(1), extras=means)


def reference_output(model: Any, batch: Mapping[str, Any]) -> Output:
    """Return as predictions each side's `ref_log_probs`, computed just as `dpo` computes them."""
    found = _log_probs(model, *(TokenBatch.of("dpo", batch[side]) for side in SIDES))
    by_side: Any = {side: x[:, :-1] for side, x in zip(SIDES, found, strict=True)}
    return Output(jnp.zeros(len(found[0])), by_side)


def _log_probs(model: Any, chosen: TokenBatch, rejected: TokenBatch) -> list[Array]:
    """One call of the model halves the time to compile, and needs no common width."""
    if not takes_segments(model):
        return [chosen.log_probs(model), rejected.log_probs(model)]
    return jnp.split(chosen.beside(rejected).log_probs(model), [chosen.tokens.shape[1]], 1)
