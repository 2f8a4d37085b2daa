"""What a run was made from: its packages, and a fingerprint of its data."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import platform
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import burnjax
from burnjax.ops._internal import native_library

_PACKAGES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "numpy",
    "pillow",
    "tokenizers",
    "pyarrow",
    "torch",
    "triton",
)


@dataclasses.dataclass(frozen=True)
class DataFingerprint:
    """The fields' names are keys of `provenance.json`, and never change."""

    data: str  # Of the files or arrays.
    items: str | None  # Of what was read, where that says more.
    checks: Mapping[str, str]  # Further hashes. One that either side lacks is not compared.

    def matches(self, stored: Mapping[str, Any]) -> bool:
        if any(stored["checks"].get(name, own) != own for name, own in self.checks.items()):
            return False
        if self.items and stored["items"]:
            return bool(self.items == stored["items"])
        return bool(self.data == stored["data"])


def digest(contents: Iterable[Any]) -> str:
    """Hash files, arrays and texts. Where the files lie makes no difference."""
    whole = hashlib.sha256()
    for part in contents:
        if isinstance(part, Path):
            with part.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        elif isinstance(part, str):
            whole.update(f"{len(part)} {part}".encode(errors="surrogatepass"))
        else:
            whole.update(f"{part.dtype} {part.shape}".encode())
            whole.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return f"sha256:{whole.hexdigest()}"


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "burnjax": burnjax.__version__}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    library = native_library()
    return {
        "versions": versions,
        "device": jax.local_devices()[0].device_kind,
        "cpu_kernels": "jnp" if isinstance(library, str) else library.instruction_set,
    }
