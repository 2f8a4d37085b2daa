"""Flax's layout, in Linen and NNX: channels-last kernels, and a dim for attention heads."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from burnjax import nn
from burnjax.core.layouts import layouts_of
from burnjax.core.param import Variable
from burnjax.store.adapters.burn import NORMS, BurnAdapter
from burnjax.store.adapters.tensor_spec import TensorSpec, dotted, spec_of

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORM_NAMES = {"gamma": "scale", "beta": "bias", "running_mean": "mean", "running_var": "var"}


class FlaxAdapter(BurnAdapter):
    def specs(self, value: Any, id: str = "", name: str = "") -> Iterator[TensorSpec]:
        if not isinstance(value, nn.MultiHeadAttention) or not self.has(dotted(name, "out")):
            yield from super().specs(value, id, name)
            return
        for field, theirs in (("query",) * 2, ("key",) * 2, ("value",) * 2, ("output", "out")):
            for spec in self.specs(getattr(value, field), dotted(id, field), dotted(name, theirs)):
                shape = list(spec.shape)
                if field != "output":  # Flax gives the heads a dim of their own.
                    shape[-1:] = value.n_heads, shape[-1] // value.n_heads
                elif spec.name.endswith("kernel"):
                    shape[-2:-1] = value.n_heads, shape[-2] // value.n_heads
                yield dataclasses.replace(spec, reshaped=tuple(shape))

    def variable_spec(
        self, owner: Any, field: Any, variable: Variable, id: str, prefix: str
    ) -> TensorSpec:
        kernel, layout = dotted(prefix, "kernel"), layouts_of(owner).get(field)
        spatial = tuple(range(2, layout.ndim if layout else 2))
        if field == "weight" and isinstance(owner, nn.Linear):
            return spec_of(kernel, id, variable, (1, 0) if owner.layout == "col" else None)
        if field == "weight" and isinstance(owner, _CONVS):
            return spec_of(kernel, id, variable, (*spatial, 1, 0))
        if field == "weight" and isinstance(owner, _TRANSPOSED_CONVS):
            return spec_of(kernel, id, variable, (*spatial, 0, 1), flipped=spatial)
        if isinstance(owner, NORMS):
            field = _NORM_NAMES.get(field, field)
        return super().variable_spec(
            owner, "embedding" if isinstance(owner, nn.Embedding) else field, variable, id, prefix
        )

    def child_names(self, owner: Any, name: str) -> dict[Any, str]:
        """Linen calls the items of a list `layers_0`, and NNX `layers.0`."""
        if not isinstance(owner, list | tuple):
            return {}
        joined = {number: f"{name}_{number}" for number in range(len(owner))}
        return {number: each for number, each in joined.items() if not self.lacks(each)}
