"""Launching a Triton kernel of `kernels/`."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.cuda import card
from burnjax.ops.base.primitive import vary_alike, varying_axes

_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)


def can_run(*arrays: Array | None) -> bool:
    """Whether the arrays are floats of up to 32 bits, and of a known size that is not 0."""
    present = [x for x in arrays if x is not None]
    return all(x.dtype in _FLOATS and is_static(x) for x in present) and not isinstance(
        card.jax_triton(), str
    )


def dot_precision(x: Array) -> str:
    """As in XLA, the factors of a float32 product are rounded to TF32 unless JAX is told not to."""
    setting = jax.config.values["jax_default_matmul_precision"]
    is_rounded = x.dtype != jnp.float32 or setting in (None, "default", "bfloat16")
    return "tf32" if is_rounded else "ieee"


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int, least: int = 16) -> int:
    """Round up. A side of `tl.dot` has at least 16."""
    return max(1 << (size - 1).bit_length(), least)


def launch(
    name: str,
    grid: tuple[int, ...],
    arguments: Mapping[str, Any],
    results: Mapping[str, jax.ShapeDtypeStruct | None],
    *,
    warps: int,
    stages: int,
) -> dict[str, Array]:
    """Run the kernel `module.function`, whose parameters are named by the two mappings.

    A result that is None is not wanted. One with the name of the first parameter takes its memory.
    """
    module, function = name.split(".")
    kernel = getattr(importlib.import_module(f"{__package__}.kernels.{module}"), function)
    arrays = {key: x for key, x in arguments.items() if isinstance(x, Array)}
    arrays = dict(zip(arrays, vary_alike(tuple(arrays.values())), strict=True))
    wanted = [key for key in kernel.arg_names if results.get(key) is not None]
    with warnings.catch_warnings():
        # Its successor, a Ref, is not discharged inside another primitive's lowering.
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")
        outputs = card.jax_triton().triton_call(  # type: ignore[union-attr]
            kernel=kernel,
            name=f"burnjax_{module}_{function}",
            grid=grid,
            out_type=[results[key] for key in wanted],
            input_output_aliases={0: 0} if wanted[0] in arguments else {},
            num_warps=warps,
            num_stages=stages,
            backend_options=_compiler_options(),
            compute_capability=card.compute_capability(),
            **{key: None for key in results if key not in wanted} | dict(arguments) | arrays,
        )
    if axes := tuple(sorted(varying_axes(next(iter(arrays.values()))))):
        outputs = [lax.pcast(x, axes, to="varying") for x in outputs]
    return dict(zip(wanted, outputs, strict=True))


def _compiler_options() -> dict[str, Any]:
    return {
        # XLA assembles the PTX, with a ptxas that may be older than Triton's: CUDA 12.3 or 12.9.
        "ptx_version": 83 if card.compute_capability() <= 90 else 88,
        "enable_fp_fusion": True,  # It is not the default from Triton 3.10.
    }
