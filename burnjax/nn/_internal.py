"""What the other packages may use of `nn`, besides its public names."""

from burnjax._utils.checks import require
from burnjax.nn import position_ids
from burnjax.nn.attention import BaseAttention
from burnjax.nn.checks import check_divides, check_room
from burnjax.nn.encoder_decoder import in_norm_first_order
from burnjax.nn.lora import Lora, TrainedCopy, has_lora, lora_scale, weights_by_id, with_replaced
from burnjax.nn.parametrization import has_parametrizations, identity
from burnjax.nn.quantization import Quantized, advice_on_base, has_mixed_bits, quantize_weights
from burnjax.nn.rope import unscaled_frequencies, yarn_gain
from burnjax.nn.sharding import partition_spec
from burnjax.nn.transformer import decode_blocks
