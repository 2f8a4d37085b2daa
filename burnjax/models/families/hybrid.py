"""What Gemma 3 and Qwen3.5 share: only some of their layers have full attention."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from burnjax import nn
from burnjax.core import InputError
from burnjax.models.families.llama import LlamaConfig, _LlamaLike
from burnjax.models.families.qwen3 import Qwen3Family
from burnjax.models.family import Fields

_FULL = "full_attention"


class HybridConfig(LlamaConfig):
    """Llama's options, for a decoder with QK norm, zero-centered norms and two kinds of layer.

    Attributes:
        full_attention_interval: The last of each run of so many layers has full attention.
        full_attention_layers: The numbers of those that have it, in the place of that interval.
    """

    head: Literal["none", "causal_lm", "sequence_classification"] = "causal_lm"
    full_attention_interval: PositiveInt = 4
    full_attention_layers: tuple[NonNegativeInt, ...] | None = None  # type: ignore[assignment]

    def _is_full(self, number: int) -> bool:
        if self.full_attention_layers is None:
            return (number + 1) % self.full_attention_interval == 0
        return number in self.full_attention_layers

    def block_config(self, number: int) -> nn.TransformerBlockConfig:
        """Return the config of that layer."""
        block = super().block_config(number)
        norm = block.norm.replace(zero_centered=True)
        attention = block.attention.replace(qk_norm=norm.replace(d_model=self._d_head))
        return block.replace(attention=attention, norm=norm)


class HybridFamily(_LlamaLike):
    fields = {**_LlamaLike.fields, "attention_bias": "qkv_bias"}
    defaults = {
        **_LlamaLike.defaults,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attention_bias": False,
    }
    weights = Qwen3Family.weights
    _other_layer_type: ClassVar[str]

    @staticmethod
    def text_architectures_of(name: str) -> dict[str, str]:
        return {
            f"{name}ForCausalLM": "causal_lm",
            f"{name}TextModel": "none",
            f"{name}TextForSequenceClassification": "sequence_classification",
        }

    @staticmethod
    def tower_architectures_of(name: str) -> dict[str, str]:
        return {
            f"{name}ForConditionalGeneration": "causal_lm",
            f"{name}Model": "none",
            f"{name}ForSequenceClassification": "sequence_classification",
        }

    def read_config(self, fields: Fields, head: str) -> Fields:
        options = super().read_config(fields, head) | {"output_bias": fields["attention_bias"]}
        if (kinds := fields.get("layer_types")) is None:
            return options
        if len(kinds) != options["n_layers"] or set(kinds) - {_FULL, self._other_layer_type}:
            raise InputError(
                f"layer_types has {len(kinds)} names, of {sorted(set(kinds))}, but expected "
                f"{_FULL} or {self._other_layer_type} for each of {options['n_layers']} layers."
            )
        return options | {"full_attention_layers": [at for at, x in enumerate(kinds) if x == _FULL]}

    def write_config(self, config: Any) -> Fields:
        is_full = map(config._is_full, range(config.n_layers))
        kinds = [_FULL if each else self._other_layer_type for each in is_full]
        return super().write_config(config) | {"layer_types": kinds}
