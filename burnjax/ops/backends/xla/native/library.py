"""Loading the library, if it is wanted and can be built, and calling into it."""

import ctypes
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.native import build
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.primitive import vary_alike, varying_axes

VARIABLE = "BURNJAX_NATIVE"

_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)


class Library(NamedTuple):
    instruction_set: str
    path: Path
    handler: Any


@functools.cache
def load() -> Library | str:
    """Return the library, or the reason why there is none."""
    setting = os.environ.get(VARIABLE) or "1"
    if setting not in (settings := ["0", "1", *build.INSTRUCTION_SETS]):
        raise InputError(f"{VARIABLE} is {setting!r}, but expected one of {', '.join(settings)}.")
    if setting == "0":
        return f"{VARIABLE} is 0"
    if not os.environ.get(VARIABLE) and jax.default_backend() != "cpu":
        return f"JAX has an accelerator. To have them as well, set {VARIABLE}=1"
    try:
        compiler = build.find_compiler()
        usable = [x for x in build.host_instruction_sets(compiler) if setting in ("1", x)]
        if not usable:
            lacking = "AVX2, AVX-512 or NEON" if setting == "1" else setting
            raise build.BuildError(f"this CPU has no {lacking}")
        path = build.cached_library(compiler, usable[0])
        loaded = ctypes.CDLL(str(path))
        loaded.burnjax_pool_xla_buffers()
        return Library(usable[0], path, jax.ffi.pycapsule(loaded.burnjax_run))
    except (build.BuildError, OSError) as error:
        logger.warning("Running without the native CPU kernels, which is slower: %s.", error)
        return str(error)


def can_run(*arrays: Shaped | None) -> bool:
    """Whether the arrays fit float32, have a known size that is not 0, and are on one device."""
    present = [x for x in arrays if x is not None]
    if not all(x.dtype in _FLOATS and is_static(x) and not _is_split(x) for x in present):
        return False
    return isinstance(load(), Library)


def _is_split(x: Shaped) -> bool:
    mesh = jax.typeof(x).sharding.mesh if isinstance(x, Array) else jax.sharding.get_abstract_mesh()
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def call(
    kernel: str,
    inputs: Sequence[Array | None],
    results: Sequence[Sequence[int] | jax.ShapeDtypeStruct | None],
    options: Sequence[int] = (),
    in_place: Mapping[int, int] | None = None,
    as_stored: Collection[int] = (),
    stored_results: Collection[int] = (),
) -> list[Array]:
    """Call a kernel of `csrc/`, for results of these types, or of these shapes.

    A kernel computes in float32, and a result of which only the shape is given is rounded to the
    dtype that the float inputs have in common. If the floats `as_stored` are all bfloat16, the
    kernel reads them so, and can itself round the `stored_results`. Other floats go in float32.
    None is an empty array. `in_place` maps inputs to results that may take their memory.
    """
    floats = {at: x for at, x in enumerate(inputs) if x is not None and x.dtype in _FLOATS}
    dtypes: list[Any] = [x.dtype for x in floats.values()] or [jnp.float32]
    dtype = functools.reduce(jnp.promote_types, dtypes)
    is_narrow = {floats[at].dtype for at in as_stored if at in floats} == {jnp.dtype(jnp.bfloat16)}
    kept = as_stored if is_narrow else ()
    rounded = stored_results if is_narrow and dtype == jnp.bfloat16 else ()
    wide = {at: x.astype(jnp.float32) for at, x in floats.items() if at not in kept}
    given = (wide.get(at, x) for at, x in enumerate(inputs))
    arrays = vary_alike(tuple(jnp.zeros(0, jnp.float32) if x is None else x for x in given))
    types = [
        x
        if isinstance(x, jax.ShapeDtypeStruct)
        else jax.ShapeDtypeStruct(
            (0,) if x is None else x, jnp.bfloat16 if at in rounded else jnp.float32
        )
        for at, x in enumerate(results)
    ]
    function = jax.ffi.ffi_call(_target(kernel), types, input_output_aliases=dict(in_place or {}))
    outputs = function(*arrays, kernel=kernel, options=np.array(options, np.int64))
    outputs = [
        x if isinstance(wanted, jax.ShapeDtypeStruct) else x.astype(dtype)
        for x, wanted in zip(outputs, results, strict=True)
    ]
    axes = tuple(sorted(varying_axes(arrays[0])))
    return [lax.pcast(x, axes, to="varying") if axes else x for x in outputs]


@functools.cache
def _target(kernel: str) -> str:
    """Each kernel is registered under its own name, which shows in profiles."""
    name = f"burnjax_{kernel}"
    library = load()
    assert isinstance(library, Library)
    jax.ffi.register_ffi_target(name, library.handler, platform="cpu")
    return name
