"""Running a model from Linear to Linear, so that each is quantized before the next is seen."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from burnjax.core import Module
from burnjax.core.param import shape_of, uncast
from burnjax.nn.config import M
from burnjax.nn.gptq import Moments, moments_of
from burnjax.nn.parametrization import (
    LayerWeight,
    Parametrization,
    WeightLayout,
    dense_linear,
    with_weights,
)

_INPUT, _WEIGHT = "calibration input ", "calibration weight "


def calibrated(
    model: M,
    rounded: M,
    pairs: Sequence[tuple[LayerWeight, LayerWeight]],
    inputs: Sequence[Any],
    requantize: Callable[[Any, Any, Moments], Parametrization],
) -> M:
    """Replace weights of `rounded`, in the order in which it uses them on `inputs`.

    `pairs` has each in the float `model` and in `rounded`. `requantize` gets those two, without
    any adapter, and the moments of the layer's inputs. A weight that is not seen stays as it is.
    """
    floats, plain = ([base_of(pair[side].weight) for pair in pairs] for side in (0, 1))
    marked = [_Marked(x, number, plain[number].layout) for number, x in enumerate(floats)]

    def with_bases(own: M, side: int, bases: Sequence[Any]) -> M:
        found = [pair[side] for pair in pairs]
        weights = [_with_base(x.weight, base) for x, base in zip(found, bases, strict=True)]
        return with_weights(own, found, weights)

    approximate = _linear_inputs(with_bases(rounded, 1, marked).valid(), inputs)
    done: dict[int, Parametrization] = {}
    weight = seen = None
    for number, exact in _linear_inputs(with_bases(model, 0, marked).valid(), inputs):
        x = approximate.send(weight)[1]
        if number not in done:
            if x is not seen:  # Attention's projections share theirs.
                seen, moments = x, moments_of(x, exact)
            done[number] = requantize(floats[number], plain[number], moments)
        weight = done[number].compute()
        if not x.size or not jnp.isfinite(weight).all():
            raise ValueError(
                f"quantize got a calibration batch that gives {pairs[number][0].id!r} no inputs, "
                "or some with NaN or infinity. Pass inputs that the model takes."
            )
    if not done:
        raise ValueError(
            "quantize got a calibration batch, but the model called no quantized Linear by itself, "
            "as under scan or activation checkpointing. Leave out either the batch or those."
        )
    return with_bases(rounded, 1, [done.get(number, x) for number, x in enumerate(plain)])


def base_of(weight: Any) -> Any:
    """Return the weight under any adapter."""
    return base_of(weight.base) if hasattr(weight, "base") else weight


def _with_base(weight: Any, base: Any) -> Any:
    return weight.replace(base=_with_base(weight.base, base)) if hasattr(weight, "base") else base


class _Marked(Parametrization):
    """A weight whose product shows in the jaxpr, under a number."""

    floats: Any
    number: int
    layout: WeightLayout

    @property
    def _shape(self) -> tuple[int, ...]:
        return shape_of(self.floats)

    def compute(self) -> Array:
        return uncast(self.floats)

    def _linear(self, x: Array, layout: WeightLayout) -> Array:
        if layout != self.layout:
            return super()._linear(x, layout)
        x = checkpoint_name(x, f"{_INPUT}{self.number}")
        return dense_linear(x, checkpoint_name(self.value, f"{_WEIGHT}{self.number}"), None, layout)


def _linear_inputs(
    model: Module, inputs: Sequence[Any]
) -> Generator[tuple[int, Array], Array | None, None]:
    """Run `model(*inputs)`, and yield the number and the input of each marked product in turn.

    A weight that is sent back takes the place of the product's own. Only the arrays that are still
    needed are held, and nothing after the last product runs. One inside a loop is not seen.
    """
    closed = jax.make_jaxpr(lambda model, inputs: model(*inputs))(model, inputs)
    jaxpr, arguments = closed.jaxpr, jax.tree.leaves((model, inputs))
    marks = [x.params["name"] if x.primitive.name == "name" else "" for x in jaxpr.eqns]
    count = max((at + 1 for at, mark in enumerate(marks) if mark.startswith(_WEIGHT)), default=0)
    steps, replacement = jaxpr.eqns[:count], None
    last_reads = {x: step for step in steps for x in step.invars if not isinstance(x, Literal)}
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True))
    for step, mark in zip(steps, marks, strict=False):
        results = [x.val if isinstance(x, Literal) else values[x] for x in step.invars]
        if mark.startswith(_INPUT):
            replacement = yield int(mark.removeprefix(_INPUT)), results[0]
        elif not mark.startswith(_WEIGHT):
            with step.ctx.manager:
                found = step.primitive.bind(*results, **step.primitive.get_bind_params(step.params))
            results = found if step.primitive.multiple_results else [found]
        elif replacement is not None:
            results = [replacement.astype(results[0].dtype)]
        values |= {x: y for x, y in zip(step.outvars, results, strict=True) if x in last_reads}
        for x in step.invars:
            if not isinstance(x, Literal) and last_reads[x] is step:
                values.pop(x, None)
