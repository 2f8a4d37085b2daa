"""A pretrained model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from burnjax._utils.files import parse_errors
from burnjax._utils.logging import logger
from burnjax.core import InputError

VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.txt", "vocab.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
TOKENIZER_SETTINGS_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "chat_template.jinja"),
)
_WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_ADVICE = {
    "GatedRepoError": "It is gated. Ask for access on its page, and run `hf auth login`.",
    "RepositoryNotFoundError": "Check the name. For a private repository, run `hf auth login`.",
    "RevisionNotFoundError": "The repository has no such branch, tag or commit.",
}


def files_of(name_or_folder: str | PathLike[str], revision: str | None) -> "Files":
    folder = Path(name_or_folder)
    return Files(folder) if folder.is_dir() else _Hub(str(name_or_folder), revision)


class Files:
    """A folder's files.

    Attributes:
        folder: The folder, or the name on the Hub.
        commit: That of the Hub from which all the files come, once one has been fetched.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.commit: str | None = None

    def optional(self, name: str) -> Path | None:
        """A failed download raises, since a default in the file's place could be wrong."""
        return self.folder / name if (self.folder / name).is_file() else None

    def names_in(self, subfolder: str) -> list[str]:
        return sorted(f"{subfolder}/{path.name}" for path in self.folder.glob(f"{subfolder}/*"))

    def first_of(self, *names: str) -> Path:
        for name in names:
            if path := self.optional(name):
                return path
        raise InputError(self._lacks(" or ".join(names)))

    def _lacks(self, names: str) -> str:
        return f"{self.folder} has no {names}, which a pretrained model needs."

    def settings(self, name: str) -> dict[str, Any]:
        """Return what an optional JSON file holds."""
        if (path := self.optional(name)) is None:
            return {}
        with parse_errors(path, "a model's settings"):
            return dict(json.loads(path.read_bytes()))

    def image_processor(self) -> dict[str, Any]:
        """Return its settings. transformers 5 nests them in the whole processor's, which wins."""
        whole = self.optional("processor_config.json") and self.settings("processor_config.json")
        nested = (whole or {}).get("image_processor")
        return nested if isinstance(nested, dict) else self.settings("preprocessor_config.json")

    def weights(self) -> Path:
        path = self.first_of(*_WEIGHT_FILES)
        if path.suffix == ".json":
            with parse_errors(path, "an index of shards"):
                shards = set(json.loads(path.read_bytes())["weight_map"].values())
            for shard in shards:
                self.first_of(str(shard))
        return path


class _Hub(Files):
    """Where the Hub cannot be reached, the cached snapshot stands for the repository."""

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(Path(name))
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise InputError(f"{name!r} is no folder, and no name like 'timm/resnet18.a1_in1k'.")
        try:
            import huggingface_hub
        except ImportError:
            raise InputError(
                f"{name!r} is no folder. To download it, run `pip install 'burnjax[hub]'`."
            ) from None
        self._hub: Any = huggingface_hub
        self._name, self._revision = name, revision
        self._found: dict[str, Path | None] = {}
        self._unreachable = self._why_unreachable()

    def _why_unreachable(self) -> str | None:
        """Asked once, so that a connection that breaks later is an error, and no missing file."""
        url = self._hub.hf_hub_url(self._name, "config.json", revision=self._revision)
        try:
            self._hub.get_hf_file_metadata(url)
        except Exception as error:  # Its HTTP library, and so the types, differ by version.
            return None if _response(error) is not None else _first_line(error)
        return None

    def optional(self, name: str) -> Path | None:
        if name not in self._found:
            self._found[name] = path = self._cached(name) if self._unreachable else self._get(name)
            if path and self.commit is None:  # The cache has a folder for each commit.
                self.commit = path.parents[name.count("/")].name
        return self._found[name]

    def settings(self, name: str) -> dict[str, Any]:
        if self._unreachable and name not in self._found and self._in_cache(name) is None:
            logger.warning(
                f"The cache has no {name} of {self._name}, and the Hub cannot be asked for it. If "
                "the model has that file, load the model once online, or its settings are not used."
            )
        return super().settings(name)

    def names_in(self, subfolder: str) -> list[str]:
        snapshot = Files(self.first_of("config.json", "adapter_config.json").parent)
        if not self._unreachable:
            with contextlib.suppress(Exception):  # A mirror may serve files, but list none.
                names = self._hub.list_repo_files(self._name, revision=self.commit)
                return sorted(name for name in names if name.rpartition("/")[0] == subfolder)
        return snapshot.names_in(subfolder)

    def _in_cache(self, name: str) -> object:
        """Return a path, a marker that the repository lacks the file, or else None."""
        revision = self.commit or self._revision
        return self._hub.try_to_load_from_cache(self._name, name, revision=revision)

    def _cached(self, name: str) -> Path | None:
        return Path(path) if isinstance(path := self._in_cache(name), str) else None

    def _get(self, name: str) -> Path | None:
        revision = self.commit or self._revision
        try:
            return Path(self._hub.hf_hub_download(self._name, name, revision=revision))
        except Exception as error:
            if (response := _response(error)) is None:
                raise InputError(self._failed(_first_line(error))) from None
            code, said = (response.headers.get(f"X-Error-{x}") for x in ("Code", "Message"))
            if response.status_code == 404 and code in (
                None,
                "EntryNotFound",
            ):  # A mirror has none.
                return None
            answer = (
                f"the Hub answered {response.status_code}: {said or code or _first_line(error)}"
            )
            advice = _ADVICE.get(type(error).__name__, "")
            raise InputError(self._failed(f"{answer.rstrip('.')}. {advice}".strip())) from None

    def _lacks(self, names: str) -> str:
        if self._unreachable:
            return self._failed(f"the cache has no {names}. {self._unreachable}")
        if self.commit is None:
            return self._failed(f"the Hub answered 404 for {names}. Check the name and revision.")
        return super()._lacks(names)

    def _failed(self, reason: str) -> str:
        at = f" at the revision {self._revision!r}" if self._revision else ""
        return f"{self._name!r} is no folder, and its download{at} failed: {reason}"


def _response(error: BaseException) -> Any:
    """Return the server's answer, if there was one."""
    return getattr(error, "response", getattr(error.__cause__, "response", None))


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
