"""Mixtral: Mistral with a mixture of experts in the place of each MLP."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat

from burnjax import nn
from burnjax.core.config import FractionBelowOne
from burnjax.models.decoder import Decoder
from burnjax.models.families.llama import MistralFamily
from burnjax.models.family import register_family
from burnjax.models.sparse_decoder import SparseConfig, SparseFamily


class Mixtral(Decoder):
    """A Mixtral: a `Decoder` like Mistral, whose MLPs are mixtures of experts.

    >>> sizes = {"d_model": 4, "d_ff": 8, "n_heads": 2, "n_layers": 1}
    >>> mixtral = models.MixtralConfig(8, n_experts=4, **sizes).init(key)
    >>> mixtral.generate([[1, 2]], 3, temperature=0).shape
    (1, 5)
    """

    config: "MixtralConfig"


class MixtralConfig(SparseConfig):
    """A Mixtral. Its other options and default sizes are those of `LlamaConfig`.

    Attributes:
        d_ff: The hidden size of each expert.
        router_jitter: In training, a mixture's input is multiplied by noise within 1 ± this.
    """

    model_class: ClassVar[type[Decoder]] = Mixtral

    model_type: Literal["mixtral"] = "mixtral"  # type: ignore[assignment]
    epsilon: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    router_jitter: FractionBelowOne = 0.0

    def block_config(self, number: int) -> nn.TransformerBlockConfig:
        """Return the config of that layer: Mistral's, with a mixture of experts."""
        mixture = self._mixture(self.d_ff, jitter=self.router_jitter)
        return super().block_config(number).replace(mlp=mixture)


@register_family
class MixtralFamily(SparseFamily, MistralFamily):
    """Mixtral: a language model, or for data with targets a classifier."""

    model_type, config_class = "mixtral", MixtralConfig
    architectures = MistralFamily.architectures_of("Mixtral")
    fields = {
        **MistralFamily.fields,
        "num_local_experts": "n_experts",
        "num_experts_per_tok": "experts_per_token",
        "router_jitter_noise": "router_jitter",
    }
    defaults: ClassVar[dict[str, Any]] = {
        **MistralFamily.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_jitter_noise": 0.0,
    }
    weights = {
        **MistralFamily.weights,
        "blocks.{}.mlp.router": "layers.{}.block_sparse_moe.gate",
        "blocks.{}.mlp.experts.gate": "layers.{}.block_sparse_moe.experts.*.w1",
        "blocks.{}.mlp.experts.up": "layers.{}.block_sparse_moe.experts.*.w3",
        "blocks.{}.mlp.experts.down": "layers.{}.block_sparse_moe.experts.*.w2",
    }
    scratch_options = {**MistralFamily.scratch_options, "d_ff": 176}
    free_options = (*SparseFamily.free_options, "router_jitter")
    _aliases = {**MistralFamily._aliases, "num_experts": "num_local_experts"}
