"""What the other packages may use of `ops`, besides its public names."""

from burnjax.ops.backends.xla.backend import XlaBackend
from burnjax.ops.backends.xla.cuda.verification import report as gpu_kernels
from burnjax.ops.backends.xla.dispatch import Algorithm, Choice
from burnjax.ops.backends.xla.native.library import load as native_library
from burnjax.ops.backends.xla.shards import on_each_shard
from burnjax.ops.base import kernels, key_ranges
from burnjax.ops.base.autocast import autocast_float32, autocasting
from burnjax.ops.base.barrier import barrier
from burnjax.ops.base.elementwise import elementwise_op
from burnjax.ops.base.index_checks import (
    BadIndexError,
    check_in_range,
    describe_bad_index,
    first_bad_index,
    watching_indices,
)
from burnjax.ops.base.kernels.grouped import group_bounds
from burnjax.ops.base.kernels.quantized import dequantized, quantized_width
from burnjax.ops.base.mesh_axes import on_auto_axes
from burnjax.ops.base.primitive import Primitive, allow_promotion
from burnjax.ops.base.recorder import Recorder, one_op
from burnjax.ops.base.shapes import unbroadcast
from burnjax.ops.base.windows import Padding, PerDim, Windows, parse_windows
from burnjax.ops.nn.attention import attention_in_ranges
from burnjax.ops.nn.cross_entropy import Reduction, check_targets, nll_loss
from burnjax.ops.nn.delta_rule import short_conv
from burnjax.ops.nn.expert_dispatch import combine, dispatch, sort_by_expert
from burnjax.ops.nn.interpolate import cubic
from burnjax.ops.nn.normalization import batch_norm_inference, mixed_batch_norm
from burnjax.ops.nn.pooling import images
from burnjax.ops.nn.recurrent import gru_steps, lstm_steps
from burnjax.ops.nn.rnnt import IMPOSSIBLE
from burnjax.ops.nn.sample import Sampling
from burnjax.ops.tensor.grouped_matmul import (
    checked_group_sizes,
    grouped_linear,
    grouped_quantized_linear,
)
from burnjax.ops.tensor.indexing import resized
from burnjax.ops.tensor.matmul import linear_transposed, lora_linear, quantized_linear
from burnjax.ops.tensor.reduction import upcast_op
from burnjax.ops.tensor.shape import with_shape
