"""Alignment losses: CTC and RNN-T, which sum over all alignments of labels with steps."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import NonNegativeInt

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_rank, lengths_of, operand, require
from burnjax.core import Module
from burnjax.nn.checks import nan_unless
from burnjax.nn.config import WeightlessConfig
from burnjax.nn.losses.pointwise import reduced
from burnjax.ops._internal import IMPOSSIBLE, Reduction, upcast_op


class CTCLoss(Module):
    """Connectionist temporal classification, for labels that are not aligned with the input.

    The loss is `-log(p)`, where `p` sums the probabilities of all alignments that give the labels.
    """

    blank: int = 0
    zero_infinity: bool = False

    def forward(
        self,
        log_probs: Array,
        targets: Array,
        input_lengths: Array,
        target_lengths: Array,
        reduction: Reduction = "mean",
    ) -> Array:
        """Score each row's steps against its labels.

        Args:
            log_probs: `[steps, batch, classes]`. Logits give the same loss.
            targets: `[batch, labels]` integers, padded at the end.
            input_lengths: `[batch]`: the number of each row's steps, without padding.
            target_lengths: `[batch]`: the number of each row's labels, without padding.
            reduction: `"mean"`, `"sum"`, or `"none"` for a loss of `[batch]`. The mean first
                divides each row's loss by its target length.
        """
        name = "CTCLoss"
        scores = operand(name, log_probs, FLOATS, "log_probs")
        labels = operand(name, targets, ("int",), "targets")
        check_rank(name, "log_probs", scores, "steps", "batch", "classes")
        steps, batch, classes = scores.shape
        if labels.ndim != 2 or len(labels) != batch or self.blank >= classes or steps == 0:
            raise ValueError(
                f"{name} got log_probs of shape {scores.shape} and targets of shape "
                f"{labels.shape}, but expected (steps, batch, classes) and (batch, labels), with a "
                f"step or more and a class for the blank, {self.blank}. Steps come first here."
            )
        frames = lengths_of(name, "input_lengths", input_lengths, batch=batch, maximum=steps)
        counts = lengths_of(
            name, "target_lengths", target_lengths, batch=batch, maximum=labels.shape[1]
        )
        is_padding = jnp.arange(labels.shape[1])[None] >= counts[:, None]
        is_valid = is_padding | ((labels >= 0) & (labels < classes) & (labels != self.blank))
        require(name, "targets", labels, is_valid, f"0 to {classes - 1}, but not {self.blank}")

        losses = _row_losses(self, upcast_op(scores), frames, labels, is_padding)
        fits = (frames >= 0) & (frames <= steps) & (counts >= 0) & (counts <= labels.shape[1])
        losses = nan_unless(is_valid.all(1) & fits, losses)
        if reduction == "mean":
            losses /= jnp.maximum(counts, 1)
        return reduced(self, losses, reduction, scores)


@jax.jit
def _row_losses(
    loss: CTCLoss, scores: Array, frames: Array, labels: Array, is_padding: Array
) -> Array:
    is_past_end = jnp.arange(len(scores))[None] >= frames[:, None]
    scores = ops.mask_fill(ops.swap_dims(scores, 0, 1), is_past_end[..., None], 0)
    spare = [(0, 0), (0, 1)]  # optax needs a column even if no row has a label.
    with jax.default_matmul_precision("highest"):  # It picks each label's score by a product.
        losses = optax.ctc_loss(
            ops.clamp_min(scores, IMPOSSIBLE),
            is_past_end.astype(scores.dtype),
            jnp.pad(labels, spare),
            jnp.pad(is_padding, spare, constant_values=True).astype(jnp.int32),
            blank_id=loss.blank,
            log_epsilon=IMPOSSIBLE,
        ).astype(scores.dtype)
    return ops.mask_fill(losses, losses > -IMPOSSIBLE / 2, 0 if loss.zero_infinity else jnp.inf)


class CTCLossConfig(WeightlessConfig[CTCLoss]):
    """Builds a `CTCLoss`, to call as `loss(log_probs, targets, input_lengths, target_lengths)`.

    Attributes:
        blank: The class that stands for no label.
        zero_infinity: Whether a target that no alignment can give costs 0 instead of infinity.
    """

    blank: NonNegativeInt = 0
    zero_infinity: bool = False


class RNNTLoss(Module):
    """The transducer loss of speech recognition, which sums over all alignments as CTC does.

    Unlike in CTC, a step may emit several labels, and each depends on those before it. It calls
    `ops.rnnt_loss`.
    """

    blank: int = 0
    logits: bool = True

    def forward(
        self,
        logits: Array,
        targets: Array,
        logit_lengths: Array,
        target_lengths: Array,
        reduction: Reduction = "mean",
    ) -> Array:
        """Score each row's steps against its labels.

        Args:
            logits: `[batch, steps, labels + 1, classes]`, from the joiner.
            targets: `[batch, labels]` integers, padded at the end.
            logit_lengths: `[batch]`: the number of each row's steps, without padding.
            target_lengths: `[batch]`: the number of each row's labels, without padding.
            reduction: `"mean"` over the rows, `"sum"`, or `"none"` for a loss of `[batch]`.
        """
        inputs = logits, targets, logit_lengths, target_lengths
        losses = ops.rnnt_loss(*inputs, blank=self.blank, fused_log_softmax=self.logits)
        return reduced(self, losses, reduction, losses)


class RNNTLossConfig(WeightlessConfig[RNNTLoss]):
    """Builds an `RNNTLoss`, to call as `loss(logits, targets, logit_lengths, target_lengths)`.

    Attributes:
        blank: The class that stands for no label. torchaudio's default is the last one.
        logits: Whether the input holds logits. Otherwise it holds log-probabilities.
    """

    blank: NonNegativeInt = 0
    logits: bool = True
