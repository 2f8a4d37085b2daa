"""Every kernel, with its typed signature and its plain definition: the `reference` backend.

An op calls one as `kernels.conv(backend, ...)`. A backend replaces it by a method of that name,
with `self` in place of `backend`.
"""

from burnjax._utils.exports import list_exports as _list_exports
from burnjax.ops.base.kernels.attention import (
    attention_bwd as attention_bwd,
    attention_fwd as attention_fwd,
)
from burnjax.ops.base.kernels.convolution import (
    conv as conv,
    conv_grads as conv_grads,
    conv_input_grad as conv_input_grad,
    conv_weight_grad as conv_weight_grad,
)
from burnjax.ops.base.kernels.cross_entropy import (
    linear_logsumexp_bwd as linear_logsumexp_bwd,
    linear_logsumexp_fwd as linear_logsumexp_fwd,
    linear_logsumexp_with_grads as linear_logsumexp_with_grads,
    softmax_weights as softmax_weights,
)
from burnjax.ops.base.kernels.delta_rule import (
    chunk_recurrence as chunk_recurrence,
    delta_rule_bwd as delta_rule_bwd,
    delta_rule_fwd as delta_rule_fwd,
)
from burnjax.ops.base.kernels.general import (
    channel_sum as channel_sum,
    delay as delay,
    image_layout as image_layout,
    matmul as matmul,
    matmul_nt as matmul_nt,
    matmul_plus_low_rank as matmul_plus_low_rank,
    matmul_tn as matmul_tn,
    reshape as reshape,
    run_formula as run_formula,
)
from burnjax.ops.base.kernels.grouped import (
    grouped_matmul as grouped_matmul,
    grouped_matmul_nt as grouped_matmul_nt,
    grouped_matmul_tn as grouped_matmul_tn,
    grouped_quantized_matmul as grouped_quantized_matmul,
)
from burnjax.ops.base.kernels.normalization import (
    batch_norm_bwd as batch_norm_bwd,
    batch_norm_fwd as batch_norm_fwd,
    layer_norm_bwd as layer_norm_bwd,
    layer_norm_fwd as layer_norm_fwd,
)
from burnjax.ops.base.kernels.pooling import (
    window_max as window_max,
    window_max_bwd as window_max_bwd,
    window_max_fwd as window_max_fwd,
    window_sum as window_sum,
)
from burnjax.ops.base.kernels.quantized import (
    quantized_matmul as quantized_matmul,
    quantized_matmul_plus_low_rank as quantized_matmul_plus_low_rank,
)
from burnjax.ops.base.kernels.recurrent import (
    gru_bwd as gru_bwd,
    gru_fwd as gru_fwd,
    lstm_bwd as lstm_bwd,
    lstm_fwd as lstm_fwd,
)
from burnjax.ops.base.kernels.short_conv import (
    short_conv_bwd as short_conv_bwd,
    short_conv_fwd as short_conv_fwd,
)

_list_exports(globals())
