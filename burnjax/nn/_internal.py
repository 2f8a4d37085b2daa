"""What the other packages may use of `nn`, besides its public names."""

from burnjax._utils.checks import require
from burnjax.nn import position_ids
from burnjax.nn.checks import check_divides, check_room
from burnjax.nn.encoder_decoder import in_norm_first_order
from burnjax.nn.lora import has_lora
from burnjax.nn.parametrization import has_parametrizations
from burnjax.nn.quantization import advice_on_base, has_mixed_bits, quantize_weights
from burnjax.nn.rope import yarn_gain
from burnjax.nn.transformer import decode_blocks
