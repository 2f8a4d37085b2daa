"""The default backend's algorithms. A call gets the first row that supports it and is faster.

A CPU's `is_faster` rules come from timing each algorithm over many shapes, as `benchmarks.sweep`
does. An accelerator's come from the memory and the launches that `benchmarks.compiled` counts.
"""

from burnjax.ops.backends.xla import group_tiles, portable, precomputed_grads
from burnjax.ops.backends.xla.accelerator import (
    attention as large_attention,
    batch_norm,
    channel_sum,
    convolution,
    cross_entropy as large_loss,
    layer_norm,
    pooling as winners,
)
from burnjax.ops.backends.xla.cpu import (
    attention,
    cross_entropy,
    depthwise,
    flatten,
    im2col,
    pooling,
    scheduling,
    winograd,
)
from burnjax.ops.backends.xla.cpu.patches import grad_rows
from burnjax.ops.backends.xla.cuda.table import ALGORITHMS as CUDA_ALGORITHMS
from burnjax.ops.backends.xla.dispatch import (
    ACCELERATOR,
    Algorithm as Row,
    ForeignAlgorithm as Foreign,
)
from burnjax.ops.backends.xla.native import (
    attention as flash,
    convolution as conv,
    cross_entropy as loss,
    decoding,
    delta_rule as delta,
    grouped_matmul as grouped,
    matmul,
    normalization as norm,
    pooling as pool,
    recurrent,
)
from burnjax.ops.backends.xla.native.library import can_run
from burnjax.ops.backends.xla.native.matmul import NN, NT, TN
from burnjax.ops.base import kernels as k

_F2, _F4 = winograd.F2, winograd.F4

# fmt: off
ALGORITHMS = (
    # Kernel, name, run, platform, supports, is_faster.
    Foreign(k.matmul_nt, "decoding_native", decoding.matmul_nt, "cpu", NT.supports,
            decoding.is_matmul_faster),
    Foreign(k.quantized_matmul, "decoding_native", decoding.matmul_nt, "cpu",
            decoding.supports_quantized, decoding.is_quantized_faster),
    Foreign(k.matmul, "native", NN.run, "cpu", NN.supports, NN.is_faster),
    Foreign(k.matmul_nt, "native", NT.run, "cpu", NT.supports, NT.is_faster),
    Foreign(k.matmul_tn, "native", TN.run, "cpu", TN.supports, TN.is_faster),
    Foreign(k.matmul_plus_low_rank, "native", matmul.low_rank, "cpu", matmul.supports_low_rank,
            matmul.is_low_rank_faster),
    Foreign(k.quantized_matmul, "native", matmul.quantized, "cpu", matmul.supports_quantized),
    Foreign(k.quantized_matmul_plus_low_rank, "native", matmul.quantized, "cpu",
            matmul.supports_quantized, matmul.is_quantized_low_rank_faster),
    Foreign(k.grouped_matmul, "native", grouped.matmul, "cpu", grouped.supports),
    Foreign(k.grouped_matmul_nt, "native", grouped.matmul_nt, "cpu", grouped.supports),
    Foreign(k.grouped_matmul_tn, "native", grouped.matmul_tn, "cpu", grouped.supports),
    Foreign(k.grouped_quantized_matmul, "native", grouped.quantized_matmul, "cpu",
            grouped.supports_quantized),
    *conv.rows("depthwise_native", "depthwise", conv.is_depthwise),
    *conv.rows("winograd_native", "winograd", conv.is_3x3, conv.is_winograd_faster),
    *conv.rows("direct_native", "conv", conv.is_direct),
    Foreign(k.batch_norm_fwd, "native", norm.batch_norm_fwd, "cpu", norm.supports_batch_norm_fwd),
    Foreign(k.batch_norm_bwd, "native", norm.batch_norm_bwd, "cpu", norm.supports_batch_norm_bwd,
            takes_used=True),
    Foreign(k.channel_sum, "native", norm.channel_sum, "cpu", can_run, norm.is_channel_sum_faster),
    Foreign(k.layer_norm_fwd, "native", norm.layer_norm_fwd, "cpu", norm.supports_layer_norm_fwd,
            takes_used=True),
    Foreign(k.layer_norm_bwd, "native", norm.layer_norm_bwd, "cpu", norm.supports_layer_norm_bwd,
            takes_used=True),
    Foreign(k.window_max_fwd, "native", pool.fwd, "cpu", pool.supports, pool.is_faster,
            takes_used=True),
    Foreign(k.window_max_bwd, "native", pool.bwd, "cpu", pool.supports_bwd, pool.is_faster_bwd),
    Foreign(k.attention_fwd, "native", flash.fwd, "cpu", flash.supports, flash.is_faster),
    Foreign(k.attention_fwd, "decoding_native", flash.decode, "cpu", flash.supports_decoding,
            flash.is_decoding_faster),
    Foreign(k.attention_bwd, "native", flash.bwd, "cpu", flash.supports, flash.is_faster),
    Foreign(k.linear_logsumexp_with_grads, "native", loss.run, "cpu", loss.supports,
            takes_used=True),
    Foreign(k.lstm_fwd, "native", recurrent.lstm_fwd, "cpu", recurrent.supports, takes_used=True),
    Foreign(k.lstm_bwd, "native", recurrent.lstm_bwd, "cpu", recurrent.supports),
    Foreign(k.gru_fwd, "native", recurrent.gru_fwd, "cpu", recurrent.supports, takes_used=True),
    Foreign(k.gru_bwd, "native", recurrent.gru_bwd, "cpu", recurrent.supports),
    Foreign(k.delta_rule_fwd, "native", delta.fwd, "cpu", delta.supports, takes_used=True),
    Foreign(k.delta_rule_bwd, "native", delta.bwd, "cpu", delta.supports),
    Foreign(k.short_conv_fwd, "native", delta.conv_fwd, "cpu", delta.supports_conv),
    Foreign(k.short_conv_bwd, "native", delta.conv_bwd, "cpu", delta.supports_conv),

    *CUDA_ALGORITHMS,

    Row(k.conv, "depthwise", depthwise.conv, "cpu", depthwise.supports),
    Row(k.conv, "winograd_f2", _F2.conv, "cpu", winograd.supports, _F2.is_faster),
    Row(k.conv, "winograd_f4", _F4.conv, "cpu", winograd.supports, _F4.is_faster),
    Row(k.conv, "im2col", im2col.conv, "cpu", im2col.supports, im2col.is_faster),
    Row(k.conv, "by_shard", convolution.conv, ACCELERATOR, convolution.is_grouped),

    Row(k.conv_input_grad, "depthwise", depthwise.input_grad, "cpu", depthwise.supports),
    Row(k.conv_weight_grad, "depthwise", depthwise.weight_grad, "cpu", depthwise.supports),
    *grad_rows("winograd_f2", _F2.grads, winograd.supports, _F2.has_faster_grads),
    *grad_rows("winograd_f4", _F4.grads, winograd.supports, _F4.has_faster_grads),
    *grad_rows("im2col", im2col.grads, im2col.supports, im2col.has_faster_grads,
               im2col.has_faster_weight_grad),
    Row(k.conv_input_grad, "xla", portable.conv_input_grad, "cpu"),
    Row(k.conv_weight_grad, "xla", portable.conv_weight_grad, "cpu"),
    Row(k.conv_input_grad, "linear_transpose", convolution.input_grad, ACCELERATOR),
    Row(k.conv_weight_grad, "linear_transpose", convolution.weight_grad, ACCELERATOR),

    Row(k.batch_norm_fwd, "one_pass", batch_norm.fwd, ACCELERATOR, batch_norm.supports_fwd),
    Row(k.batch_norm_bwd, "one_pass", batch_norm.bwd, ACCELERATOR, batch_norm.supports_bwd),

    Row(k.layer_norm_fwd, "recomputed", layer_norm.fwd, ACCELERATOR, layer_norm.supports_fwd),
    Row(k.layer_norm_bwd, "recomputed", layer_norm.bwd, ACCELERATOR, layer_norm.supports_bwd),
    Row(k.channel_sum, "one_pass", channel_sum.run, ACCELERATOR, channel_sum.supports),

    Row(k.window_max, "running_max", pooling.window_max, "cpu", is_faster=pooling.is_faster),
    Row(k.window_max_fwd, "optimization_barrier", winners.fwd, ACCELERATOR),

    Row(k.attention_fwd, "query_blocks", attention.fwd, "cpu", attention.supports,
        attention.is_faster),
    Row(k.attention_bwd, "query_blocks", attention.bwd, "cpu", attention.supports,
        attention.is_faster),
    Row(k.attention_fwd, "large_blocks", large_attention.fwd, ACCELERATOR,
        large_attention.supports, large_attention.is_faster),
    Row(k.attention_bwd, "large_blocks", large_attention.bwd, ACCELERATOR,
        large_attention.supports, large_attention.is_faster),

    # For all platforms, since branches by platform could not return different residuals.
    Row(k.linear_logsumexp_fwd, "precomputed_grads", precomputed_grads.fwd, None,
        precomputed_grads.supports, precomputed_grads.is_faster),
    Row(k.linear_logsumexp_bwd, "precomputed_grads", precomputed_grads.bwd, None,
        precomputed_grads.supports_bwd),
    Row(k.linear_logsumexp_with_grads, "precomputed_grads", cross_entropy.with_grads, "cpu"),
    Row(k.linear_logsumexp_with_grads, "large_blocks", large_loss.with_grads, ACCELERATOR),
    Row(k.linear_logsumexp_fwd, "large_blocks", large_loss.fwd, ACCELERATOR, large_loss.supports,
        large_loss.is_faster),
    Row(k.linear_logsumexp_bwd, "large_blocks", large_loss.bwd, ACCELERATOR,
        large_loss.supports_bwd, large_loss.is_faster_bwd),

    Row(k.grouped_matmul, "tiles", group_tiles.matmul, None, group_tiles.supports),
    Row(k.grouped_matmul_nt, "tiles", group_tiles.matmul_nt, None, group_tiles.supports),
    Row(k.grouped_matmul_tn, "tiles", group_tiles.matmul_tn, None, group_tiles.supports),
    Row(k.grouped_quantized_matmul, "tiles", group_tiles.quantized_matmul, None,
        group_tiles.supports, group_tiles.is_quantized_faster),

    Row(k.matmul_nt, "dot_general", portable.matmul_nt),
    Row(k.image_layout, "channels_last", portable.image_layout),
    Row(k.reshape, "lone_transpose", flatten.reshape, "cpu", flatten.supports, flatten.is_faster),
    Row(k.delay, "dependent_zero", scheduling.delay, "cpu"),
    Row(k.delay, "optimization_barrier", portable.delay, ACCELERATOR),
)
# fmt: on
