"""Gemma 3: most layers have a sliding window, and each sublayer has a norm on its output too."""

from typing import Any, ClassVar, Literal

from jax import Array
from pydantic import PositiveFloat, PositiveInt

from burnjax import nn, ops
from burnjax.core import InputError
from burnjax.models.decoder import Decoder
from burnjax.models.families.hybrid import HybridConfig, HybridFamily
from burnjax.models.family import Fields, register_family
from burnjax.models.heads import ActivationName
from burnjax.models.vision_tower import BesideVisionTower

_LAYER_TYPES = ("full_attention", "sliding_attention")


class Gemma3(Decoder):
    """Gemma 3's text model: a `Decoder` whose embeddings are multiplied by `sqrt(d_model)`.

    >>> gemma = models.Gemma3Config(8, d_model=4, d_ff=8, n_heads=2, n_layers=1).init(key)
    >>> gemma.generate([[1, 2]], 3, temperature=0).shape
    (1, 5)
    """

    config: "Gemma3Config"

    def input_embeddings(self, tokens: Array, positions: Array) -> Array:
        return ops.mul_scalar(super().input_embeddings(tokens, positions), self.config.d_model**0.5)


class Gemma3Config(HybridConfig):
    """A Gemma 3. `rope_theta` and `rope_scaling` are those of the layers with full attention.

    Attributes:
        local_rope_theta: The base of RoPE's wavelengths in the layers with a sliding window.
        query_pre_attn_scalar: The scores are divided by its root. By default, `d_head`.
    """

    model_class: ClassVar[type[Decoder]] = Gemma3

    model_type: Literal["gemma3_text"] = "gemma3_text"  # type: ignore[assignment]
    activation: ActivationName = "gelu_pytorch_tanh"
    rope_theta: PositiveFloat = 1e6
    sliding_window: PositiveInt = 512
    full_attention_interval: PositiveInt = 6
    local_rope_theta: PositiveFloat = 10000.0
    query_pre_attn_scalar: PositiveInt | None = None

    def block_config(self, number: int) -> nn.TransformerBlockConfig:
        """Return the config of that layer."""
        block, scale = super().block_config(number), self.query_pre_attn_scalar or self._d_head
        local = nn.RopeConfig(self._d_head, theta=self.local_rope_theta)
        rope = self._rope if self._is_full(number) else local
        attention = block.attention.replace(rope=rope, scale=scale**-0.5)
        return block.replace(attention=attention, output_norms=True)


@register_family
class Gemma3Family(HybridFamily):
    """Gemma 3: a language model, or for data with targets a classifier."""

    model_type, kind, config_class = "gemma3_text", "gemma3", Gemma3Config
    architectures = HybridFamily.text_architectures_of("Gemma3")
    fields = {
        **{name: ours for name, ours in HybridFamily.fields.items() if name != "hidden_act"},
        "hidden_activation": "activation",
        "sliding_window": "sliding_window",
        "sliding_window_pattern": "full_attention_interval",
        "rope_local_base_freq": "local_rope_theta",
        "query_pre_attn_scalar": "query_pre_attn_scalar",
    }
    defaults = {
        **HybridFamily.defaults,
        "vocab_size": 262208,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
        "num_attention_heads": 8,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0,
        "query_pre_attn_scalar": 256,
    }
    fixed = {
        **HybridFamily.fixed,
        **dict.fromkeys(["final_logit_softcapping", "attn_logit_softcapping"]),
        "use_bidirectional_attention": False,
    }
    weights = {
        **HybridFamily.weights,
        "blocks.{}.attention_output_norm": "layers.{}.post_attention_layernorm",
        "blocks.{}.mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "blocks.{}.mlp_output_norm": "layers.{}.post_feedforward_layernorm",
    }
    _other_layer_type = "sliding_attention"

    def read_config(self, fields: Fields, head: str) -> Fields:
        tables = fields.get("rope_parameters") or {}
        full, local = (tables.get(kind) or {} for kind in _LAYER_TYPES)
        if (
            tables.keys() - _LAYER_TYPES
            or not (isinstance(full, dict) and isinstance(local, dict))
            or (local.get("rope_type") or local.get("type")) not in (None, "default")
        ):
            raise InputError(
                f"its rope_parameters are {tables}, but expected a table for full_attention, and "
                "one without scaling for sliding_attention."
            )
        theta = local.get("rope_theta", fields["rope_local_base_freq"])
        rope = {"rope_scaling": full | (fields.get("rope_scaling") or {}), "rope_parameters": {}}
        return super().read_config(fields | rope, head) | {"local_rope_theta": theta}

    def write_config(self, config: Any) -> Fields:
        scalar = config.query_pre_attn_scalar or config._d_head
        return super().write_config(config) | {"query_pre_attn_scalar": scalar}


@register_family
class Gemma3VisionFamily(BesideVisionTower, Gemma3Family):
    model_type, kind = "gemma3", "gemma3"
    architectures = HybridFamily.tower_architectures_of("Gemma3")
    _towers = ("*vision_tower.*", "*multi_modal_projector.*")
