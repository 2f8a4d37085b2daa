"""JAX's calls, branches and loops."""

from typing import Any

import jax
import numpy as np

from burnjax.onnx.exporter.builder import Value
from burnjax.onnx.exporter.converter import PRIMITIVE_RULES, Converter, rule


@rule(PRIMITIVE_RULES, "jit", "closed_call", "checkpoint", "remat2")
@rule(PRIMITIVE_RULES, "custom_jvp_call", "custom_vjp_call")
def call(g: Converter, *inputs: Value, **options: Any) -> list[Value]:
    return g.convert(options.get("jaxpr") or options["call_jaxpr"], *inputs)


@rule(PRIMITIVE_RULES, "platform_index")
def platform_index(g: Converter, *, platforms: Any) -> Value:
    """The default branch, or else the CPU's."""
    fitting = [at for at, names in enumerate(platforms) if names is None or "cpu" in names]
    return g.constant(fitting[-1], np.int32)


@rule(PRIMITIVE_RULES, "cond")
def cond(g: Converter, index: Value, *inputs: Value, branches: Any, **_: Any) -> list[Value]:
    if index.constant is not None:
        return g.convert(branches[index.constant.item()], *inputs)

    def from_branch(g: Converter, at: int) -> list[Value]:
        if at == len(branches) - 1:
            return g.convert(branches[at], *inputs)
        avals = branches[at].out_avals
        outputs = g.nodes(
            "If",
            len(avals),
            g("Equal", index, g.constant(at, index.dtype)),
            then_branch=g.subgraph(lambda inner: inner.convert(branches[at], *inputs)),
            else_branch=g.subgraph(lambda inner: from_branch(inner, at + 1)),
        )
        return [g.typed(x, aval.shape, aval.dtype) for x, aval in zip(outputs, avals, strict=True)]

    return from_branch(g, 0)


@rule(PRIMITIVE_RULES, "scan")
def scan(
    g: Converter, *inputs: Value, jaxpr: Any, length: Any, reverse: bool, **options: Any
) -> list[Value]:
    if "ft_in" in options:  # From jax 0.11 on.
        num_consts, num_carry, _ = map(len, options["ft_in"].unpack())
    else:
        num_consts, num_carry = options["num_consts"], options["num_carry"]
    consts, looped = inputs[:num_consts], list(inputs[num_consts:])
    avals, count = list(jaxpr.in_avals[num_consts:]), len(looped)
    if count == num_carry:  # ONNX takes the number of steps from a scanned input.
        looped.append(g("Range", g.scalar(0), g.scalar(length), g.scalar(1)))
        avals.append(jax.ShapeDtypeStruct((), np.int64))
    scanned, stacked = len(looped) - num_carry, len(jaxpr.out_avals) - num_carry
    return g.nodes(
        "Scan",
        len(jaxpr.out_avals),
        *looped,
        body=g.subgraph(lambda inner, *xs: inner.convert(jaxpr, *consts, *xs[:count]), *avals),
        num_scan_inputs=scanned,
        scan_input_directions=[int(reverse)] * scanned,
        scan_output_directions=[int(reverse)] * stacked or None,
    )


@rule(PRIMITIVE_RULES, "while")
def while_(
    g: Converter,
    *inputs: Value,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> list[Value]:
    count = cond_nconsts + body_nconsts
    of_cond, of_body, state = inputs[:cond_nconsts], inputs[cond_nconsts:count], inputs[count:]

    def step(inner: Converter, _step: Value, _going: Value, *state: Value) -> list[Value]:
        new = inner.convert(body_jaxpr, *of_body, *state)
        return [*inner.convert(cond_jaxpr, *of_cond, *new), *new]

    counters = (jax.ShapeDtypeStruct((), dtype) for dtype in (np.int64, bool))
    body = g.subgraph(step, *counters, *(x.aval for x in state))
    (going,) = g.convert(cond_jaxpr, *of_cond, *state)
    return g.nodes("Loop", len(state), None, going, *state, body=body)
