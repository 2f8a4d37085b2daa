"""LoRA: low-rank adapters on frozen weights."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from burnjax import ops
from burnjax._utils.checks import integer, scalar
from burnjax.core import Module, Param, named_modules, replace_at
from burnjax.core.flatten import FlatModule
from burnjax.core.layouts import Layout
from burnjax.core.param import dtype_of, shape_of, uncast
from burnjax.core.scope import split_key
from burnjax.nn import parametrization
from burnjax.nn.config import M
from burnjax.nn.linear import Linear
from burnjax.nn.parametrization import Parametrization, WeightLayout
from burnjax.nn.quantization import Quantized
from burnjax.ops._internal import lora_linear


class Lora(Parametrization):
    """`base + scale * lora_a @ lora_b`, where the product is transposed for the `"col"` layout."""

    base: Param
    lora_a: Param  # [d_input, rank]
    lora_b: Param  # [rank, d_output]
    scale: float
    layout: WeightLayout

    _stored_fields = ("scale",)
    _layouts: ClassVar = dict.fromkeys(("lora_a", "lora_b"), Layout(2, inputs_first=True))

    @property
    def _shape(self) -> tuple[int, ...]:
        return shape_of(self.base)

    def compute(self) -> Array:
        update = ops.matmul(*self._factors(uncast(self.lora_a), uncast(self.lora_b), "row"))
        return ops.add(uncast(self.base), update)

    def _linear(self, x: Array, layout: WeightLayout) -> Array:
        down, up = self._factors(self.lora_a.value, self.lora_b.value, layout)
        if isinstance(self.base, Param):
            return lora_linear(x, self.base.value, down, up, layout == "col")
        frozen = parametrization.linear(x, self.base, None, layout)
        return ops.add(frozen, ops.linear(ops.linear(x, down), up))

    def _rows(self, indices: Array) -> Array:
        down, up = self._factors(uncast(self.lora_a), uncast(self.lora_b), "row")
        frozen = parametrization.rows(self.base, indices)
        return ops.add(frozen, ops.linear(ops.embedding(down, indices), up))

    def _factors(self, a: Array, b: Array, layout: WeightLayout) -> tuple[Array, Array]:
        """Return the two matrices for a reader in that layout."""
        b = ops.mul_scalar(b, self.scale)
        return (a, b) if layout == self.layout else (ops.transpose(b), ops.transpose(a))


def apply_lora(
    model: M,
    rank: int,
    *,
    key: Array,
    alpha: float | None = None,
    pattern: str | tuple[str, ...] = "*",
) -> M:
    """Freeze `model`, and add LoRA adapters to Linear weights. The output starts unchanged.

    A weight becomes `base + alpha / rank * lora_a @ lora_b`, wherever it is read: a head that is
    tied to an embedding stays tied. `params()` then holds the adapters alone, and any new
    classifier from `models.from_pretrained(num_labels=...)`.

    Args:
        model: It may be quantized, which gives QLoRA. Each layer of a stack for `scan` gets
            its own adapters.
        rank: The inner size of each adapter. PEFT's `r`.
        key: Draws `lora_a`, uniform within `±1 / sqrt(d_input)`. `lora_b` starts at 0.
        alpha: By default, `rank`. A record keeps it, so adapters that are loaded bring their own.
        pattern: One glob over the weights' ids, or several. PEFT's `target_modules`.

    >>> tuned = nn.apply_lora(nn.LinearConfig(8, 4).init(key), 2, key=key)
    >>> {id: x.shape for id, x in tuned.params().items()}
    {'weight.lora_a': (8, 2), 'weight.lora_b': (2, 4)}
    """
    rank = integer("apply_lora", "rank", rank, minimum=1)
    strength: Any = rank if alpha is None else scalar("apply_lora", "alpha", alpha, math.ulp(0))
    if has_lora(model):
        raise ValueError("apply_lora got a model that has adapters already. Call merge_lora first.")
    new = {  # Those that `models.from_pretrained` drew at random.
        f"{path}.{id}".removeprefix(".")
        for path, part in named_modules(model).items()
        for id in getattr(part, "_new_ids", ())
    }
    model = model.no_grad()
    found = parametrization.matching_weights("apply_lora", model, (Linear,), pattern)
    adapted = []
    for each, own_key in zip(found, split_key(key, len(found)), strict=True):
        shape, dtype = shape_of(each.weight)[-2:], dtype_of(each.weight)
        d_input, d_output = shape if each.output_dim else shape[::-1]
        bound = d_input**-0.5
        a = Param(jax.random.uniform(own_key, (*each.stack, d_input, rank), dtype, -bound, bound))
        b = Param(jnp.zeros((*each.stack, rank, d_output), dtype))
        adapted.append(
            Lora(each.weight, a, b, strength / rank, "row" if each.output_dim else "col")
        )
    return _with_trainable(parametrization.with_weights(model, found, adapted), new)


def _with_trainable(model: M, ids: set[str]) -> M:
    """Unfreeze these weights. One that is quantized trains by its adapter, or else as floats."""
    for id, part in named_modules(model).items() if ids else ():
        if id in ids and isinstance(part, Quantized):
            model = replace_at(model, id, Param(part.compute()))
    for leaf in FlatModule(model).variables() if ids else ():
        if leaf.id.removesuffix(".base") in ids:
            model = model.require_grad(leaf.id)
    return model


def has_lora(model: Module) -> bool:
    return any(isinstance(part, Lora) for part in named_modules(model).values())


def without_adapters(model: M) -> M:
    """Return the model that the adapters were added to. It shares its arrays with `model`.

    >>> base = nn.LinearConfig(8, 4).init(key)
    >>> nn.without_adapters(nn.apply_lora(base, 2, key=key)).weight.value is base.weight.value
    True
    """
    return parametrization.map_parametrizations(
        model, lambda weight: weight.base if isinstance(weight, Lora) else weight
    )


def merge_lora(model: M) -> M:
    """Add the adapters into their weights, and unfreeze the model. The output stays the same.

    A quantized weight with an adapter becomes floats.
    """

    def merged(weight: Parametrization) -> Any:
        if isinstance(weight, Lora):
            return Param(weight.valid().compute())
        return weight.no_grad() if isinstance(weight, Quantized) else weight

    return parametrization.map_parametrizations(model.require_grad(), merged)
