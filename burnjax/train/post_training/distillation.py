"""Knowledge distillation from a teacher's logits."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax import ops
from burnjax._utils.checks import scalar
from burnjax.core import Module
from burnjax.core.param import autocast, value_of
from burnjax.train.next_token import TokenBatch, check_language_model
from burnjax.train.output import Output
from burnjax.train.post_training.reference import frozen_like


def distillation(
    model: Any, batch: Any, *, teacher: Module, temperature: float = 1.0, alpha: float = 1.0
) -> Output:
    """`alpha * temperature**2 * KL(teacher || model) + (1 - alpha) * cross-entropy`, by token.

    Neither model's logits are ever held whole. The extras are `kl` and `cross_entropy`. Bind the
    teacher with `functools.partial`, and the Learner places it as it does the model.

    Args:
        model: As for `language_modelling`, like `batch`.
        teacher: A language model with the same tokenizer. Its width may differ, and logits past
            the model's vocabulary are left out.
        temperature: Divides both models' logits in the KL divergence.
        alpha: The share of the teacher in the loss. The rest is that of the labels.
    """
    check_language_model("distillation", model)
    check_language_model("distillation's teacher", teacher)
    scalar("distillation", "temperature", temperature, math.ulp(0))
    scalar("distillation", "alpha", alpha, 0, 1)
    other, classes = frozen_like(model, teacher), model.head.d_output
    if other.head.d_output < classes:
        raise ValueError(
            f"distillation got a teacher of {other.head.d_output:,} tokens, but the model has "
            f"{classes:,}. Choose a teacher with the same tokenizer."
        )
    tokens = TokenBatch.of("distillation", batch)
    is_scored = tokens.picked(tokens.is_scored)[..., None]

    def operands(head: Any, hidden: Array) -> tuple[Array, Array, Array | None]:
        bias = None if (whole := value_of(head.bias)) is None else whole[:classes] / temperature
        rows = jnp.where(is_scored, hidden / temperature, 0)  # Padding may hold a NaN.
        return autocast(rows, head.weight), head.matrix[:, :classes], bias

    hidden = tokens.features(model)
    own, target = operands(model.head, hidden), operands(other.head, tokens.features(other))
    wide = jnp.promote_types(hidden.dtype, jnp.float32)
    kl = tokens.spread(ops.linear_kl_div(*own[:2], *target[:2], own[2], target[2], dtype=wide))
    hard = tokens.cross_entropy(model, hidden, will_reduce=True)
    losses = alpha * temperature**2 * kl
    return tokens.mean_by_token(
        losses if alpha == 1 else losses + (1 - alpha) * hard, kl=kl, cross_entropy=hard
    )
