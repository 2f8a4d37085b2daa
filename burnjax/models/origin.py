"""What a pretrained model came with, besides the weights that it uses."""

import copy
import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from burnjax._utils.files import write_atomically
from burnjax._utils.hub_files import Files
from burnjax.core import Config, Module, field
from burnjax.core.memory_maps import release_pages
from burnjax.core.records import Record
from burnjax.models.assets import read_assets, unlinked, write_assets
from burnjax.store._internal import checksum, read_tensors, write_tensors

M = TypeVar("M", bound=Module)

_UNUSED = "unused.safetensors"
_SAMPLE_SIZE = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Base:
    """Where a model's weights came from, which an adapter for them must name.

    Attributes:
        name: The name on the Hub, or the folder.
        revision: The commit on the Hub.
        samples: A few values of each tensor, which show if it has since been trained or merged.
    """

    name: str
    revision: str | None = None
    samples: Record = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, files: Files, tensors: Record) -> Self:
        name = files.folder.as_posix() if files.commit else str(files.folder.absolute())
        return cls(name, files.commit, {name: _sample(x) for name, x in tensors.items()})

    def has(self, name: str, tensor: NDArray[Any]) -> bool:
        if name not in self.samples:
            return True
        return np.array_equal(self.samples[name].astype(tensor.dtype), _sample(tensor))


def _sample(tensor: NDArray[Any]) -> NDArray[Any]:
    release_pages()
    return tensor.flat[np.linspace(0, tensor.size - 1, min(tensor.size, _SAMPLE_SIZE), dtype=int)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """All that `save_pretrained` gives back. It is held in memory, as the source may not last.

    It is static, so jit hashes and compares it on each call. A digest of the contents makes that
    cheap, and makes two models from the same files one tree structure.

    Attributes:
        fields: The config.json that described the model when it was loaded.
        assets: The tokenizer's files and the like, by their paths in the folder.
        tensors: Those that the model does not use, such as a pooler, by their names in the file.
        prefix: That of the base model's tensors in the file, if it is to stay.
        dtype: That of the file's weights, unless the caller chose another.
        new_ids: The weights that were drawn at random, which therefore must be trained.
        base: Not in the digest, since it differs with the weights.
        had_adapter: Whether it came as an adapter on that base. Not in the digest either.
    """

    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    assets: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    tensors: Record = dataclasses.field(default_factory=dict)
    prefix: str | None = None
    dtype: str | None = None
    new_ids: tuple[str, ...] = ()
    base: Base | None = None
    had_adapter: bool = False

    @functools.cached_property
    def _digest(self) -> str:
        assets = {name: hashlib.sha256(x).hexdigest() for name, x in self.assets.items()}
        parts = self.fields, assets, checksum(self.tensors), self.prefix, self.dtype, self.new_ids
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Origin({self._digest[:8]})"

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def write(self, folder: Path) -> None:
        """Write a model's folder without the model's weights, as a run keeps it."""
        folder.mkdir(exist_ok=True)
        write_assets(folder, self.assets)
        marks = {
            "prefix": self.prefix,
            "dtype": self.dtype,
            "adapter": "true" if self.had_adapter else None,
        }
        known = {name: x for name, x in marks.items() if x is not None}
        write_tensors(unlinked(folder, _UNUSED), self.tensors, known)
        write_atomically(unlinked(folder, "config.json"), json.dumps(self.fields, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return what `write` wrote, if it came to its end."""
        files = Files(folder)
        if not all(map(files.optional, (_UNUSED, "config.json"))):
            return None
        tensors, marks = read_tensors(folder / _UNUSED)
        fields, assets = files.settings("config.json"), read_assets(files)
        prefix, dtype = marks.get("prefix"), marks.get("dtype")
        return cls(fields, assets, tensors, prefix, dtype, had_adapter="adapter" in marks)


class PretrainedModel(Module):
    """The base of the families' models."""

    origin: Origin | None = field(default=None, kw_only=True)

    @property
    def _new_ids(self) -> tuple[str, ...]:
        """`nn.apply_lora` leaves these trainable."""
        return self.origin.new_ids if self.origin else ()


def origin_of(model: Module) -> Origin | None:
    if isinstance(model, PretrainedModel):
        return model.origin
    private = getattr(getattr(model, "config", None), "__pydantic_private__", None)
    return (private or {}).get("_origin")


def with_origin(model: M, origin: Origin) -> M:
    """A user's own model has no field for it, so there it is a private attribute of the config."""
    if isinstance(model, PretrainedModel):
        return model.replace(origin=origin)
    if not isinstance(config := getattr(model, "config", None), Config):
        return model
    private = (config.__pydantic_private__ or {}) | {"_origin": origin}
    object.__setattr__(config := copy.copy(config), "__pydantic_private__", private)
    return model.replace(config=config)
