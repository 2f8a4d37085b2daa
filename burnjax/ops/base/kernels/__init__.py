"""Every kernel, with its typed signature and its plain definition: the `reference` backend.

An op calls one as `kernels.conv(backend, ...)`. A backend replaces it by a method of that name,
with `self` in place of `backend`.
"""

from burnjax.ops.base.kernels.attention import attention_bwd, attention_fwd
from burnjax.ops.base.kernels.convolution import conv, conv_grads, conv_input_grad, conv_weight_grad
from burnjax.ops.base.kernels.cross_entropy import (
    linear_logsumexp_bwd,
    linear_logsumexp_fwd,
    linear_logsumexp_with_grads,
)
from burnjax.ops.base.kernels.general import (
    channel_sum,
    delay,
    image_layout,
    matmul,
    matmul_nt,
    matmul_plus_low_rank,
    matmul_tn,
    reshape,
    run_formula,
)
from burnjax.ops.base.kernels.normalization import (
    batch_norm_bwd,
    batch_norm_fwd,
    layer_norm_bwd,
    layer_norm_fwd,
)
from burnjax.ops.base.kernels.pooling import window_max, window_max_bwd, window_max_fwd, window_sum
from burnjax.ops.base.kernels.quantized import quantized_matmul
from burnjax.ops.base.kernels.recurrent import gru_bwd, gru_fwd, lstm_bwd, lstm_fwd

__all__ = [
    "attention_bwd",
    "attention_fwd",
    "batch_norm_bwd",
    "batch_norm_fwd",
    "channel_sum",
    "conv",
    "conv_grads",
    "conv_input_grad",
    "conv_weight_grad",
    "delay",
    "gru_bwd",
    "gru_fwd",
    "image_layout",
    "layer_norm_bwd",
    "layer_norm_fwd",
    "linear_logsumexp_bwd",
    "linear_logsumexp_fwd",
    "linear_logsumexp_with_grads",
    "lstm_bwd",
    "lstm_fwd",
    "matmul",
    "matmul_nt",
    "matmul_plus_low_rank",
    "matmul_tn",
    "quantized_matmul",
    "reshape",
    "run_formula",
    "window_max",
    "window_max_bwd",
    "window_max_fwd",
    "window_sum",
]
