"""What the decoders with a mixture of experts share: their options, and their files' forms."""

import re
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt, model_validator

from burnjax import nn
from burnjax.core.records import Record
from burnjax.models.families.llama import LlamaConfig
from burnjax.models.family import Family, Fields, renamed
from burnjax.models.heads import ACTIVATIONS
from burnjax.models.layers import SMALL_NORMAL


class SparseConfig(LlamaConfig):
    """The options of a decoder's mixtures of experts.

    Attributes:
        n_experts: The number of experts in a layer.
        experts_per_token: How many of them a token goes through.
        load_balancing: The coefficient of the load-balancing loss, which
            `train.language_modelling` adds. A `config.json` gives its `router_aux_loss_coef` if it
            has `output_router_logits`, and otherwise 0.
    """

    n_experts: PositiveInt = 8
    experts_per_token: PositiveInt = 2
    load_balancing: NonNegativeFloat = 0.001

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.experts_per_token > self.n_experts:
            raise ValueError(
                f"a token would go through {self.experts_per_token} experts, but a layer has "
                f"{self.n_experts}."
            )
        return self

    def _mixture(self, d_ff: int, **options: Any) -> nn.MixtureOfExpertsConfig:
        return nn.MixtureOfExpertsConfig(
            self.d_model,
            d_ff,
            n_experts=self.n_experts,
            top_k=self.experts_per_token,
            load_balancing=self.load_balancing,
            initializer=SMALL_NORMAL,
            activation=ACTIVATIONS[self.activation],
            **options,
        )


# transformers 5 can also write its own layout: all experts in one tensor, with gate and up fused.
_STACKED = re.compile(
    r"layers\.(\d+)\.mlp\.(experts\.gate_up_proj|experts\.down_proj|gate\.weight)"
)
_PARTS = {
    "experts.gate_up_proj": ("experts.gate", "experts.up"),
    "experts.down_proj": ("experts.down",),
    "gate.weight": ("router",),
}


class SparseFamily(Family):
    """Comes before a dense family among the bases of one with experts."""

    free_options = (*Family.free_options, "load_balancing")

    def read_config(self, fields: Fields, head: str) -> Fields:
        aliased = {x: fields[alias] for alias, x in self._aliases.items() if alias in fields}
        fields = fields | {name: x for name, x in aliased.items() if name in self.fields}
        coefficient = fields.get("router_aux_loss_coef", 0.001)
        balancing = {"load_balancing": coefficient if fields.get("output_router_logits") else 0.0}
        return super().read_config(fields, head) | balancing

    def write_config(self, config: Any) -> Fields:
        fields = super().write_config(config) | {"output_router_logits": config.load_balancing > 0}
        return fields | ({"router_aux_loss_coef": x} if (x := config.load_balancing) else {})

    def _resolve_copies(self, config: Any, tensors: Record) -> None:
        for match in list(filter(None, map(_STACKED.fullmatch, tensors))):
            ids = (f"blocks.{match[1]}.mlp.{part}.weight" for part in _PARTS[match[2]])
            names = [str(renamed(id, self.weight_map(config))) for id in ids]
            if tensors[match[0]].ndim > 1:
                parts = np.array_split(tensors.pop(match[0]), len(names), 1)
                tensors |= zip(names, parts, strict=True)
