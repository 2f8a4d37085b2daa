"""A language model's tokens, and the share of the devices' peak that they stand for (MFU)."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from burnjax import nn
from burnjax._utils.padding import without_masks
from burnjax.core import Module, Param, named_modules
from burnjax.nn._internal import BaseAttention, Lora
from burnjax.train.distributed import DeviceMesh

# Dense bfloat16, from the makers' data sheets, by JAX's `device_kind`.
_PEAK_TERAFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA B200": 2250,
    "NVIDIA L4": 121,
    "NVIDIA L40S": 362,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


def peak_flops(mesh: DeviceMesh) -> float | None:
    kind = mesh.own_devices[0].device_kind if mesh.own_devices else None
    return 1e12 * _PEAK_TERAFLOPS[kind] * len(mesh.devices) if kind in _PEAK_TERAFLOPS else None


class TokenCounter:
    """Counts as the PaLM paper does: the products of both passes, and none that is repeated."""

    def __init__(self, model: Module) -> None:
        traits = "_predicts_next_token", "_continues_prompt", "features"  # Those of a decoder.
        self._counts = all(getattr(model, name, False) for name in traits)
        modules = list(named_modules(model).values()) if self._counts else []
        dense = (x for x in modules if type(x) is not nn.GroupedLinear and isinstance(x, nn.Linear))
        self._flops = sum(map(_linear_flops, dense))
        for layer in (x for x in modules if isinstance(x, nn.MixtureOfExperts)):
            experts = layer.experts.gate, layer.experts.up, layer.experts.down
            self._flops += layer.router.top_k * sum(map(_linear_flops, experts))
        attentions = (x for x in modules if isinstance(x, BaseAttention))
        self._attentions = [(x.output.d_input, getattr(x, "window", None)) for x in attentions]

    def of(self, share: Any, rows: int) -> tuple[float, float]:
        """Return the tokens and the FLOPs of a batch of `rows`, given this process's share."""
        tokens = flops = 0.0
        for length, real in _lengths(without_masks(share)) if self._counts else ():
            scores = sum(12 * width * min(length, x or length) for width, x in self._attentions)
            tokens, flops = tokens + rows * real, flops + rows * real * (self._flops + scores)
        return tokens, flops


def _linear_flops(layer: nn.Linear) -> int:
    """A frozen weight needs no gradient, which spares one product of three."""
    weight: Any = layer.weight
    trains = weight.trainable if isinstance(weight, Param) else bool(weight.params())
    return (6 if trains and not isinstance(weight, Lora) else 4) * layer.d_input * layer.d_output


def _lengths(batch: Any) -> Iterator[tuple[int, float]]:
    """Yield the length of the rows of each array of tokens, and their mean count of real ones."""
    if isinstance(batch, Mapping) and "input_ids" in batch:
        length, mask = batch["input_ids"].shape[-1], batch.get("attention_mask")
        yield length, length * (float(np.mean(mask)) if isinstance(mask, np.ndarray) else 1)
    elif isinstance(batch, Mapping):
        yield from (
            x for part in batch.values() if isinstance(part, Mapping) for x in _lengths(part)
        )
    elif np.ndim(first := jax.tree.leaves(batch)[0]) == 2:
        length = first.shape[1] - (first is batch)  # A lone array's last token is only a target.
        yield length, length
