"""Qwen3: Qwen2 with QK norm, and by default without biases."""

from typing import ClassVar, Literal

from pydantic import PositiveFloat

from burnjax import nn
from burnjax.models.decoder import Decoder
from burnjax.models.families.llama import LlamaConfig, Qwen2Family
from burnjax.models.family import Fields, register_family
from burnjax.models.gguf.architectures import QwenArchitecture


class Qwen3(Decoder):
    """A Qwen3: a `Decoder` like Llama, which normalizes each head of its queries and keys.

    >>> qwen = models.Qwen3Config(8, d_model=4, d_ff=8, n_heads=2, n_layers=1).init(key)
    >>> qwen.generate([[1, 2]], 3, temperature=0).shape
    (1, 5)
    """

    config: "Qwen3Config"


class Qwen3Config(LlamaConfig):
    """A dense Qwen3. Its options and default sizes are those of `LlamaConfig`."""

    model_class: ClassVar[type[Decoder]] = Qwen3

    model_type: Literal["qwen3"] = "qwen3"  # type: ignore[assignment]
    rope_theta: PositiveFloat = 1e6

    def block_config(self, number: int) -> nn.TransformerBlockConfig:
        """Return the config of that layer: Llama's, with QK norm."""
        block = super().block_config(number)
        qk_norm = nn.RmsNormConfig(self._d_head, epsilon=self.epsilon)
        return block.replace(attention=block.attention.replace(qk_norm=qk_norm))


@register_family
class Qwen3Family(Qwen2Family):
    """Qwen3: a language model, or for data with targets a classifier."""

    model_type, config_class = "qwen3", Qwen3Config
    architectures = Qwen2Family.architectures_of("Qwen3")
    _gguf = QwenArchitecture("qwen3", has_own_head_size=True)
    fields = {**Qwen2Family.fields, "attention_bias": "qkv_bias"}
    defaults = {**Qwen2Family.defaults, "head_dim": 128, "attention_bias": False}
    weights = {
        **Qwen2Family.weights,
        "blocks.{}.attention.query_norm": "layers.{}.self_attn.q_norm",
        "blocks.{}.attention.key_norm": "layers.{}.self_attn.k_norm",
    }

    def read_config(self, fields: Fields, head: str) -> Fields:
        biases = dict.fromkeys(["qkv_bias", "output_bias"], fields["attention_bias"])
        return super().read_config(fields, head) | biases
