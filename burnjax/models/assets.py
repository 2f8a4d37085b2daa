"""A model's assets: the files of its tokenizer, its processor and the like.

They are taken by name, so a repository's code and its other weights never come along.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from burnjax._utils.files import parse_errors, write_atomically
from burnjax._utils.hub_files import TOKENIZER_SETTINGS_FILES, VOCABULARY_FILES, Files

GENERATION_CONFIG, IMAGE_PROCESSOR = "generation_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (IMAGE_PROCESSOR, "processor_config.json")
_TOKENIZER_FILES = (*VOCABULARY_FILES, *TOKENIZER_SETTINGS_FILES)
_TEMPLATES, MODULES = "additional_chat_templates", "modules.json"
_SENTENCE_TRANSFORMERS = (
    MODULES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def read_assets(files: Files) -> dict[str, bytes]:
    assets = {}
    for name, path in _paths(files).items():
        with parse_errors(path, "a model's file"):
            assets[name] = path.read_bytes()
    return assets


def overlaid(assets: Mapping[str, bytes], newer: Mapping[str, bytes]) -> dict[str, bytes]:
    """A tokenizer's files belong together, so they all come from one of the two."""
    if any(name in newer for name in VOCABULARY_FILES):
        return {name: x for name, x in assets.items() if not _is_tokenizers(name)} | dict(newer)
    return dict(assets) | {name: x for name, x in newer.items() if not _is_tokenizers(name)}


def write_assets(folder: Path, assets: Mapping[str, bytes]) -> None:
    for name, content in assets.items():
        (path := unlinked(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def unlinked(folder: Path, name: str) -> Path:
    """A file or a subfolder may be a link, as into the Hub's cache, which no write may follow."""
    for part in Path(name).parts:
        if (folder := folder / part).is_symlink():
            folder.unlink()
    return folder


def replace_assets(folder: Path, assets: Mapping[str, bytes], holds_model: bool) -> None:
    """Leave no file of an older save that transformers would mix with these.

    A tokenizer or a processor may have been saved there for this model. It stays if the model has
    none, or if the folder `holds_model` not yet.
    """
    new, old = dict(assets), set(_paths(Files(folder)))
    for is_part in (_is_tokenizers, PROCESSOR_FILES.__contains__):
        if not any(map(is_part, new)) or (not holds_model and any(map(is_part, old))):
            new = {name: x for name, x in new.items() if not is_part(name)}
            old = {name for name in old if not is_part(name)}
    write_assets(folder, new)
    for name in old - new.keys() if holds_model else ():
        unlinked(folder, name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Unless it holds more.
            (folder / name).parent.rmdir()


def _is_tokenizers(name: str) -> bool:
    return name in _TOKENIZER_FILES or name.startswith(f"{_TEMPLATES}/")


def _paths(files: Files) -> dict[str, Path]:
    templates = files.names_in(_TEMPLATES) if files.optional("chat_template.jinja") else []
    names = (
        *(*_TOKENIZER_FILES, GENERATION_CONFIG, *PROCESSOR_FILES, *_SENTENCE_TRANSFORMERS),
        *(x for x in templates if x.endswith(".jinja")),
        *_module_files(files),
    )
    return {name: path for name in names if (path := files.optional(name))}


def _module_files(files: Files) -> Iterator[str]:
    """sentence-transformers keeps its pooling, and any dense layer after it, in subfolders."""
    if (path := files.optional(MODULES)) is None:
        return
    with parse_errors(path, "a list of sentence-transformers' modules"):
        folders = [str(module["path"]) for module in json.loads(path.read_bytes())]
    for folder in filter(re.compile(r"\w[\w.-]*").fullmatch, folders):
        weights = (f"{folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin"))
        yield f"{folder}/config.json"
        yield from [name for name in weights if files.optional(name)][:1]
