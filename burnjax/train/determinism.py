"""XLA's options for a step that gives the same bits in every process that compiles it."""

from pathlib import Path
from typing import Any

import jax

AUTOTUNING_FOLDER = "autotuning"


def deterministic_options(directory: Path | None) -> dict[str, Any]:
    """Only a GPU needs any: it sums with atomics, and picks its kernels by timing them."""
    if jax.default_backend() != "gpu":
        return {}
    options: dict[str, Any] = {"xla_gpu_exclude_nondeterministic_ops": True}
    if directory is None:  # With nowhere to keep the results, nothing may be timed.
        return options | {"xla_gpu_deterministic_ops": True}
    folder = directory.resolve() / AUTOTUNING_FOLDER
    return options | {"xla_gpu_per_fusion_autotune_cache_dir": str(folder)}
