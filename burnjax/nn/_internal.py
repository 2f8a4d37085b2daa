"""What the other packages may use of `nn`, besides its public names."""

from burnjax._utils.checks import require
from burnjax.nn.checks import check_divides, check_room
from burnjax.nn.kv_cache import KeyValueCache
from burnjax.nn.lora import has_lora
from burnjax.nn.parametrization import has_parametrizations
from burnjax.nn.rope import yarn_gain
from burnjax.nn.transformer import in_norm_first_order

__all__ = [
    "KeyValueCache",
    "check_divides",
    "check_room",
    "has_lora",
    "has_parametrizations",
    "in_norm_first_order",
    "require",
    "yarn_gain",
]
