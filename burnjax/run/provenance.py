"""What a run was made from: its packages, and a fingerprint of its data."""

import contextlib
import hashlib
import importlib.metadata
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import burnjax

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "pillow", "tokenizers", "pyarrow", "torch")


def fingerprint(contents: Sequence[Any]) -> str:
    """Hash files and arrays. Where the files lie makes no difference."""
    whole = hashlib.sha256()
    for part in contents:
        if isinstance(part, Path):
            with part.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        else:
            whole.update(f"{part.dtype} {part.shape}".encode())
            whole.update(np.ascontiguousarray(part).data)
    return f"sha256:{whole.hexdigest()}"


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "burnjax": burnjax.__version__}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {"versions": versions, "device": jax.local_devices()[0].device_kind}
