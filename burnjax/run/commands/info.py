"""`burnjax info`: what this installation runs on."""

import jax

from burnjax.ops._internal import gpu_kernels, native_library
from burnjax.run.provenance import environment


def info() -> str:
    library = native_library()
    if isinstance(library, str):
        kernels = f"jnp, since {library}"
    else:
        kernels = f"native, for {library.instruction_set}, in {library.path}"
    settings = jax.config.values
    cache = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    lines = {
        **environment()["versions"],
        "devices": ", ".join(f"{x.platform}:{x.id} ({x.device_kind})" for x in jax.local_devices()),
        "CPU kernels": kernels,
        "GPU kernels": f"\n{'':19}".join(gpu_kernels()),
        "compilation cache": cache or "off",
    }
    return "\n".join(f"{name:19}{value}" for name, value in lines.items())
