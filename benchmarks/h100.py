"""Compiling for an H100 on a machine without one. Nothing runs, and nothing is autotuned."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from benchmarks import launches
from benchmarks.launches import Launch

# Without a card to tune on, Triton would take a fixed tile for every product.
OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class Cost(NamedTuple):
    temporary_bytes: int
    launches: Counter[Launch]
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
    return Cost(compiled.memory_analysis().temp_size_in_bytes, launches.count(text), text)
