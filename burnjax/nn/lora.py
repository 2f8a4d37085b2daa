"""LoRA: low-rank adapters on frozen weights."""

import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from burnjax import ops
from burnjax._utils.checks import integer, scalar
from burnjax.core import Module, Param, named_modules, replace_at
from burnjax.core.dtypes import is_float
from burnjax.core.errors import suggest
from burnjax.core.flatten import FlatModule, KeyPath, children, dotted
from burnjax.core.layouts import Layout
from burnjax.core.param import dtype_of, shape_of, uncast
from burnjax.core.scope import next_key, split_key
from burnjax.nn import parametrization
from burnjax.nn.config import M
from burnjax.nn.linear import Linear
from burnjax.nn.parametrization import LayerWeight, Parametrization, WeightLayout, identity
from burnjax.nn.quantization import Quantized
from burnjax.ops._internal import grouped_linear, lora_linear


class Lora(Parametrization):
    """`base + scale * lora_a @ lora_b`, where the product is transposed for the `"col"` layout."""

    base: Param
    lora_a: Param  # [d_input, rank]
    lora_b: Param  # [rank, d_output]
    scale: float
    layout: WeightLayout
    dropout: float = 0.0  # On the adapter's input.
    use_rslora: bool = False  # How `scale` came from alpha, for PEFT's config.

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
        dropped = self._dropped(x)
        if isinstance(self.base, Param) and dropped is x:
            return lora_linear(x, self.base.value, down, up, layout == "col")
        base = self.base
        if isinstance(base, Quantized) and base._multiplies_as_stored(x, layout) and dropped is x:
            return base._linear_with_adapter(x, down, up)
        frozen = parametrization.linear(x, self.base, None, layout)
        return ops.add(frozen, ops.linear(ops.linear(dropped, down), up))

    def _grouped(self, x: Array, sizes: Array, layout: WeightLayout) -> Array:
        down, up = self._factors(self.lora_a.value, self.lora_b.value, layout)
        hidden = grouped_linear(self._dropped(x), down, sizes, is_transposed=False)
        update = grouped_linear(hidden, up, sizes, is_transposed=False)
        return ops.add(parametrization.grouped(x, self.base, sizes, layout), update)

    def _dropped(self, x: Array) -> Array:
        return ops.dropout(next_key(), x, self.dropout) if self.training and self.dropout else x

    def _rows(self, indices: Array) -> Array:
        down, up = self._factors(uncast(self.lora_a), uncast(self.lora_b), "row")
        frozen = parametrization.rows(self.base, indices)
        return ops.add(frozen, ops.linear(ops.embedding(down, indices), up))

    def _split_along(self, dim: int) -> list[tuple[Any, int]]:
        is_output = (dim == -1) == (self.layout == "row")
        return [(self.base, dim), (self.lora_b, -1) if is_output else (self.lora_a, -2)]

    def _factors(self, a: Array, b: Array, layout: WeightLayout) -> tuple[Array, Array]:
        """Return the two matrices for a reader in that layout."""
        b = ops.mul_scalar(b, self.scale)
        return (a, b) if layout == self.layout else (ops.transpose(b), ops.transpose(a))


class TrainedCopy(Parametrization):
    """A weight that trains in full, beside the frozen one that it started as."""

    base: Param
    copy: Param

    @property
    def _shape(self) -> tuple[int, ...]:
        return shape_of(self.copy)

    def compute(self) -> Array:
        return uncast(self.copy)


def lora_scale(alpha: float, rank: int, use_rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if use_rslora else rank)


def apply_lora(
    model: M,
    rank: int,
    *,
    key: Array,
    alpha: float | None = None,
    pattern: str | tuple[str, ...] = "*",
    rank_pattern: Mapping[str, int] | None = None,
    alpha_pattern: Mapping[str, float] | None = None,
    use_rslora: bool = False,
    dropout: float = 0.0,
    modules_to_save: str | Sequence[str] = (),
) -> M:
    """Freeze `model`, and add LoRA adapters to Linear weights. The output starts unchanged.

    A weight becomes `base + alpha / rank * lora_a @ lora_b`, wherever it is read: a head that is
    tied to an embedding stays tied. `params()` then holds the adapters, the copies for
    `modules_to_save`, and any new classifier from `models.from_pretrained(num_labels=...)`.

    Args:
        model: It may be quantized, which gives QLoRA. Each layer of a stack for `scan` gets
            its own adapters.
        rank: The inner size of each adapter. PEFT's `r`.
        key: Draws `lora_a`, uniform within `±1 / sqrt(d_input)`. `lora_b` starts at 0.
        alpha: By default, each adapter's rank. A record keeps it, so adapters that are loaded
            bring their own.
        pattern: One glob over the weights' ids, or several. PEFT's `target_modules`.
        rank_pattern: Globs over those ids, each with another rank. The first that matches counts.
        alpha_pattern: Likewise, each with another alpha.
        use_rslora: Whether to scale by `alpha / sqrt(rank)`, as rank-stabilized LoRA does.
        dropout: The dropout probability on each adapter's input, in training.
        modules_to_save: Globs over the ids of weights to train in full, in place of an adapter.
            A copy of each trains, so that `without_adapters` still gives the base.

    >>> tuned = nn.apply_lora(nn.LinearConfig(8, 4).init(key), 2, key=key)
    >>> {id: x.shape for id, x in tuned.params().items()}
    {'weight.lora_a': (8, 2), 'weight.lora_b': (2, 4)}
    """
    rank = integer("apply_lora", "rank", rank, minimum=1)
    ranks = {
        glob: integer("apply_lora", f"rank_pattern[{glob!r}]", x, minimum=1)
        for glob, x in (rank_pattern or {}).items()
    }
    alphas = {
        glob: scalar("apply_lora", f"alpha_pattern[{glob!r}]", x, math.ulp(0))
        for glob, x in (alpha_pattern or {}).items()
    }
    if alpha is not None:
        scalar("apply_lora", "alpha", alpha, math.ulp(0))
    if not 0 <= dropout < 1:
        raise ValueError(f"apply_lora got dropout={dropout}, but expected 0 <= dropout < 1.")
    if has_lora(model):
        raise ValueError("apply_lora got a model that has adapters already. Call merge_lora first.")
    new = {  # Those that `models.from_pretrained` drew at random.
        f"{path}.{id}".removeprefix(".")
        for path, part in named_modules(model).items()
        for id in getattr(part, "_new_ids", ())
    }
    model = model.no_grad()
    saved = _weights_to_save(model, modules_to_save)
    found = parametrization.matching_weights("apply_lora", model, (Linear,), pattern)
    found = [x for x in found if identity(x.weight) not in saved]
    if not found:
        raise ValueError("apply_lora got modules_to_save that leave no weight for an adapter.")
    for name, globs in (("rank_pattern", ranks), ("alpha_pattern", alphas)):
        _check_globs(name, globs, [x.id for x in found], "weight with an adapter")

    changes: dict[int, Any] = {
        number: TrainedCopy(weight, Param(jnp.copy(uncast(weight))))
        for number, (id, weight) in saved.items()
        if id not in new
    }
    for each, own_key in zip(found, split_key(key, len(found)), strict=True):
        own_rank = _first_match(ranks, each.id, rank)
        scale = lora_scale(_first_match(alphas, each.id, alpha or own_rank), own_rank, use_rslora)
        a, b = _drawn_factors(each, own_rank, own_key)
        layout: WeightLayout = "row" if each.output_dim else "col"
        lora = Lora(each.weight, a, b, scale, layout, float(dropout), bool(use_rslora))
        changes[identity(each.weight)] = lora
    if not model.training:
        changes = {number: x.valid() for number, x in changes.items()}
    return _with_trainable(with_replaced(model, changes), new)


def _drawn_factors(layer: LayerWeight, rank: int, key: Array) -> tuple[Param, Param]:
    shape, dtype = shape_of(layer.weight)[-2:], dtype_of(layer.weight)
    d_input, d_output = shape if layer.output_dim else shape[::-1]
    bound = d_input**-0.5
    a = jax.random.uniform(key, (*layer.stack, d_input, rank), dtype, -bound, bound)
    return Param(a), Param(jnp.zeros((*layer.stack, rank, d_output), dtype))


def _weights_to_save(model: Module, patterns: str | Sequence[str]) -> dict[int, tuple[str, Any]]:
    """Return each weight that matches with its id, by its identity."""
    globs = [patterns] if isinstance(patterns, str) else patterns
    weights = weights_by_id(model) if globs else {}
    _check_globs("modules_to_save", globs, weights, "weight")
    return {
        identity(weight): (id, weight)
        for id, weight in weights.items()
        if any(fnmatchcase(id, glob) for glob in globs)
    }


def weights_by_id(value: Any, path: KeyPath = ()) -> dict[str, Any]:
    """Return the float Params and the outermost Parametrizations. A tie is there under each id."""
    if isinstance(value, Parametrization) or (isinstance(value, Param) and is_float(value.array)):
        return {dotted(path): value}
    parts = (weights_by_id(part, (*path, name)) for name, part in children(value))
    return {id: weight for part in parts for id, weight in part.items()}


def with_replaced(model: M, changes: Mapping[int, Any]) -> M:
    """Replace weights, by their identity, in all their places."""
    return parametrization._map_weights(model, lambda x: changes.get(identity(x), x))


def _check_globs(name: str, globs: Collection[str], ids: Collection[str], what: str) -> None:
    for glob in globs:
        if not any(fnmatchcase(id, glob) for id in ids):
            near = (x for x in (f"{glob}.*", f"*.{glob}.*") if any(fnmatchcase(y, x) for y in ids))
            advice = next((f"Did you mean {x!r}?" for x in near), None) or suggest(glob, ids)
            raise ValueError(
                f"apply_lora got {glob!r} in {name}, which matches no {what}. {advice}"
            )


def _first_match(values: Mapping[str, Any], id: str, default: Any) -> Any:
    return next((x for glob, x in values.items() if fnmatchcase(id, glob)), default)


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
    return any(isinstance(part, Lora | TrainedCopy) for part in named_modules(model).values())


def without_adapters(model: M) -> M:
    """Return the model that the adapters were added to. It shares its arrays with `model`.

    The weights of `modules_to_save` are the base's again. One that trained in place, such as a new
    classifier, stays as it is.

    >>> base = nn.LinearConfig(8, 4).init(key)
    >>> nn.without_adapters(nn.apply_lora(base, 2, key=key)).weight.value is base.weight.value
    True
    """
    return parametrization.map_parametrizations(
        model, lambda weight: weight.base if isinstance(weight, Lora | TrainedCopy) else weight
    )


def merge_lora(model: M) -> M:
    """Add the adapters into their weights, and unfreeze the model. The output stays the same.

    A quantized weight with an adapter becomes floats.
    """

    def merged(weight: Parametrization) -> Any:
        if isinstance(weight, Lora | TrainedCopy):
            return Param(weight.valid().compute())
        return weight.no_grad() if isinstance(weight, Quantized) else weight

    return parametrization.map_parametrizations(model.require_grad(), merged)
