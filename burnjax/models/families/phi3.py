"""Phi-3: Mistral with LongRoPE and partial RoPE, whose files fuse the projections of one input."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from burnjax import nn
from burnjax.core import InputError
from burnjax.core.config import FractionBelowOne
from burnjax.models.decoder import Decoder
from burnjax.models.families.llama import LlamaConfig, MistralFamily
from burnjax.models.family import Fields, register_family


class Phi3(Decoder):
    """A Phi-3, Phi-3.5, Phi-4 or Phi-4-mini: a `Decoder` like Mistral.

    >>> phi = models.Phi3Config(8, d_model=4, d_ff=8, n_heads=2, n_layers=1).init(key)
    >>> phi.generate([[1, 2]], 3, temperature=0).shape
    (1, 5)
    """

    config: "Phi3Config"


class Phi3Config(LlamaConfig):
    """A Phi-3. Its other options and default sizes are those of `LlamaConfig`.

    Attributes:
        partial_rotary_factor: The share of each head's features that RoPE rotates.
        dropout: The dropout probability on the output of each attention and MLP.
    """

    model_class: ClassVar[type[Decoder]] = Phi3

    model_type: Literal["phi3"] = "phi3"  # type: ignore[assignment]
    epsilon: PositiveFloat = 1e-5
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    dropout: FractionBelowOne = 0.0

    def block_config(self, number: int) -> nn.TransformerBlockConfig:
        """Return the config of that layer: Mistral's, with dropout."""
        return super().block_config(number).replace(dropout=self.dropout)


@register_family
class Phi3Family(MistralFamily):
    """Phi-3: a language model, or for data with targets a classifier."""

    model_type, config_class = "phi3", Phi3Config
    architectures = MistralFamily.architectures_of("Phi3")
    fields = {
        **MistralFamily.fields,
        "partial_rotary_factor": "partial_rotary_factor",
        "resid_pdrop": "dropout",
    }
    defaults: ClassVar[dict[str, Any]] = {
        **MistralFamily.defaults,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "num_key_value_heads": None,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "partial_rotary_factor": 1.0,
        "resid_pdrop": 0.0,
        "bos_token_id": 1,
        "eos_token_id": 32000,
        "pad_token_id": 32000,
    }
    fixed = {name: x for name, x in MistralFamily.fixed.items() if name != "partial_rotary_factor"}
    weights = {
        **MistralFamily.weights,
        "blocks.{}.attention.query": "layers.{}.self_attn.qkv_proj",
        "blocks.{}.attention.key": "layers.{}.self_attn.qkv_proj",
        "blocks.{}.attention.value": "layers.{}.self_attn.qkv_proj",
        "blocks.{}.mlp.gate": "layers.{}.mlp.gate_up_proj",
        "blocks.{}.mlp.up": "layers.{}.mlp.gate_up_proj",
    }

    def read_config(self, fields: Fields, head: str) -> Fields:
        name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
        rope = fields.get(name) or {}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind in ("su", "yarn"):  # What the first files called LongRoPE.
            fields = fields | {name: rope | {"rope_type": "longrope"}}
        elif kind not in ("default", "longrope"):
            raise InputError(f"its rope_type is {kind!r}, but Phi-3 has only 'longrope'.")
        return super().read_config(fields, head)

    def write_config(self, config: Any) -> Fields:
        fields = super().write_config(config)
        if config.rope_scaling is not None:  # Its default would outrank the one in the table.
            fields["original_max_position_embeddings"] = config.rope_scaling.original_max_positions
        return fields
