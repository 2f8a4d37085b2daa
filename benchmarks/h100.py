"""Compiling for an H100 on a machine without one. Nothing runs, and nothing is autotuned."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

# Without a card to tune on, Triton would take a fixed tile for every product.
OPTIONS = {"xla_gpu_enable_triton_gemm": False}

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r" (while|conditional|call|fusion|custom-call|copy|sort)\((.*)")


class Cost(NamedTuple):
    temporary_bytes: int
    launches: Counter[str]  # By the library call's name, or else by the kind of instruction.
    text: str


@functools.cache
def cards(count: int = 1) -> list[Any]:
    jax.devices()  # This loads the CUDA plugin.
    target = Path(__file__).with_suffix(".txtpb").read_text()
    topology = f"1x1x{count}"
    return topologies.get_topology_desc("", "cuda", target_config=target, topology=topology).devices


def cost(function: Callable[..., Any], *args: Any, options: Any = (), **jit: Any) -> Cost:
    """Only the arguments' shapes are read."""
    card = jax.sharding.make_single_device_sharding(cards()[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card), args)
    return cost_of(jax.jit(function, **jit).lower(*shapes), options)


def cost_of(lowered: jax.stages.Lowered, options: Any = ()) -> Cost:
    compiled = lowered.compile(OPTIONS | dict(options))
    text = compiled.as_text()
    return Cost(compiled.memory_analysis().temp_size_in_bytes, count_launches(text), text)


def count_launches(text: str) -> Counter[str]:
    """A loop counts once for each trip, and a conditional as its dearest branch."""
    bodies = {entry.strip() or name: body for entry, name, body in _COMPUTATION.findall(text)}

    def count(computation: str) -> Counter[str]:
        total = Counter[str]()
        for kind, rest in _INSTRUCTION.findall(bodies[computation]):
            called = [name for name in re.findall(r"%([\w.\-]+)", rest) if name in bodies]
            if kind == "while":
                trips = int(re.findall(r'"known_trip_count":\{"n":"(\d+)"', rest)[0])
                body = count(re.findall(r"body=%([\w.\-]+)", rest)[0])
                total.update({name: trips * each for name, each in body.items()})
            elif kind in ("conditional", "call"):
                total += max(map(count, called), key=Counter.total)
            else:
                total.update(re.findall(r'custom_call_target="(.*?)"', rest) or [kind])
        return total

    return count("ENTRY")
