"""Qwen3-MoE: Qwen3 with a mixture of many small experts in the place of most MLPs."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from burnjax import nn
from burnjax.models.decoder import Decoder
from burnjax.models.families.qwen3 import Qwen3Config, Qwen3Family
from burnjax.models.family import Fields, register_family
from burnjax.models.sparse_decoder import SparseConfig, SparseFamily


class Qwen3Moe(Decoder):
    """A Qwen3-MoE: a `Decoder` like Qwen3, whose MLPs are mixtures of experts.

    >>> sizes = {"d_model": 4, "d_expert": 2, "n_heads": 2, "n_layers": 1}
    >>> qwen = models.Qwen3MoeConfig(8, n_experts=4, **sizes).init(key)
    >>> qwen.generate([[1, 2]], 3, temperature=0).shape
    (1, 5)
    """

    config: "Qwen3MoeConfig"


class Qwen3MoeConfig(SparseConfig, Qwen3Config):
    """A Qwen3-MoE. Its other options and default sizes are those of `Qwen3Config`.

    Attributes:
        d_expert: The hidden size of each expert. `d_ff` is that of a dense layer's MLP.
        normalize_top_k: Whether the weights of a token's experts are scaled to sum to 1.
        sparse_every: Of so many layers, the last has experts, and the others are dense.
        dense_layers: The numbers of more layers that are dense.
    """

    model_class: ClassVar[type[Decoder]] = Qwen3Moe

    model_type: Literal["qwen3_moe"] = "qwen3_moe"  # type: ignore[assignment]
    d_expert: PositiveInt = 768
    normalize_top_k: bool = True
    sparse_every: PositiveInt = 1
    dense_layers: tuple[NonNegativeInt, ...] = ()

    def block_config(self, number: int) -> nn.TransformerBlockConfig:
        """Return the config of that layer: Qwen3's, with experts unless it is dense."""
        block = super().block_config(number)
        if number in self.dense_layers or (number + 1) % self.sparse_every:
            return block
        return block.replace(mlp=self._mixture(self.d_expert, normalize=self.normalize_top_k))


@register_family
class Qwen3MoeFamily(SparseFamily, Qwen3Family):
    """Qwen3-MoE: a language model, or for data with targets a classifier."""

    model_type = "qwen3_moe"
    config_class = Qwen3MoeConfig  # type: ignore[assignment]
    architectures = Qwen3Family.architectures_of("Qwen3Moe")
    fields = {
        **Qwen3Family.fields,
        "num_experts": "n_experts",
        "num_experts_per_tok": "experts_per_token",
        "moe_intermediate_size": "d_expert",
        "norm_topk_prob": "normalize_top_k",
        "decoder_sparse_step": "sparse_every",
        "mlp_only_layers": "dense_layers",
    }
    defaults: ClassVar[dict[str, Any]] = {
        **Qwen3Family.defaults,
        "num_key_value_heads": 4,
        "head_dim": None,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    weights = {
        **Qwen3Family.weights,
        "blocks.{}.mlp.router": "layers.{}.mlp.gate",
        "blocks.{}.mlp.experts.gate": "layers.{}.mlp.experts.*.gate_proj",
        "blocks.{}.mlp.experts.up": "layers.{}.mlp.experts.*.up_proj",
        "blocks.{}.mlp.experts.down": "layers.{}.mlp.experts.*.down_proj",
    }
    scratch_options = {**Qwen3Family.scratch_options, "d_expert": 176}
    _aliases = {**Qwen3Family._aliases, "num_local_experts": "num_experts"}

    def read_config(self, fields: Fields, head: str) -> Fields:
        # Unlike Qwen3's, a window is that of every layer, whatever these two fields say.
        fields = fields | {"max_window_layers": 0, "layer_types": None}
        return super().read_config(fields, head) | {"dense_layers": fields["mlp_only_layers"] or ()}
