"""A pretrained model's files, in a folder or on the Hugging Face Hub."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from burnjax._utils.files import parse_errors
from burnjax.core import InputError

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def files_of(name_or_folder: str | PathLike[str], revision: str | None) -> "Files":
    folder = Path(name_or_folder)
    return Files(folder) if folder.is_dir() else _Hub(str(name_or_folder), revision)


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _fetch(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).is_file() else None

    def first_of(self, *names: str) -> Path:
        failure = None
        for name in names:
            try:
                if path := self._fetch(name):
                    return path
            except InputError as error:  # Offline, a file that the model lacks fails too.
                failure = failure or error
        raise failure or InputError(
            f"{self.folder} has no {' or '.join(names)}, which a pretrained model needs."
        )

    def optional(self, name: str) -> Path | None:
        """A failed download raises, since a default in the file's place could be wrong."""
        return self._fetch(name)

    def settings(self, name: str) -> dict[str, Any]:
        """Return what an optional JSON file holds."""
        if (path := self.optional(name)) is None:
            return {}
        with parse_errors(path, "a model's settings"):
            return dict(json.loads(path.read_bytes()))

    def weights(self) -> Path:
        path = self.first_of(*_WEIGHT_FILES)
        if path.suffix == ".json":
            with parse_errors(path, "an index of safetensors shards"):
                for shard in set(json.loads(path.read_bytes())["weight_map"].values()):
                    self.first_of(shard)
        return path


class _Hub(Files):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(Path(name))
        self._name, self._revision = name, revision
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise InputError(f"{name!r} is no folder, and no name like 'timm/resnet18.a1_in1k'.")

    def _fetch(self, name: str) -> Path | None:
        try:
            import huggingface_hub as hub
            from huggingface_hub import errors
        except ImportError:
            raise InputError(
                f"{self._name!r} is no folder. To download it, run `pip install 'burnjax[hub]'`."
            ) from None
        try:
            return Path(hub.hf_hub_download(self._name, name, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            response = getattr(error.__cause__, "response", None)  # A mirror says only 404.
            if getattr(response, "status_code", None) == 404 or (
                isinstance(error, errors.LocalEntryNotFoundError)  # Offline, the cache may know.
                and hub.try_to_load_from_cache(self._name, name, revision=self._revision)
                is hub._CACHED_NO_EXIST
            ):
                return None
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self._name!r} is no folder, and its download failed: {reason}"
            ) from None
