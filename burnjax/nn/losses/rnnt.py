"""RNN-T loss."""

from jax import Array
from pydantic import NonNegativeInt

from burnjax import ops
from burnjax.core import Module
from burnjax.nn.config import WeightlessConfig
from burnjax.nn.losses.pointwise import reduced
from burnjax.ops._internal import Reduction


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
