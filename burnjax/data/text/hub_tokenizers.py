"""Reading a tokenizer from a file, a folder or the Hugging Face Hub."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from burnjax._utils.hub_files import TOKENIZER_SETTINGS_FILES, VOCABULARY_FILES, Files, files_of
from burnjax._utils.hub_library import import_transformers, muted
from burnjax.core import InputError
from burnjax.data.text.tokenizers import (
    ByteTokenizer,
    CharacterTokenizer,
    PretrainedTokenizer,
    Tokenizer,
    WordTokenizer,
)


def load_tokenizer(path: str | PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Load a Hugging Face tokenizer, whose `encode` gives the ids of transformers' `AutoTokenizer`.

    It adds special tokens such as `[CLS]`, and ignores the file's truncation, padding and BPE
    dropout. No code from the repository runs.

    Args:
        path: A model's folder or its name on the Hub, which need the extra `burnjax[hub]`. Or a
            `tokenizer.json`, which is read alone, and needs only `burnjax[tokenizers]`.
        revision: A branch, tag or commit on the Hub.
    """
    if Path(path).is_file() or Path(path).suffix == ".json":
        return _from_file(Path(path))
    return read_tokenizer(files_of(path, revision))


def read_tokenizer(files: Files) -> PretrainedTokenizer:
    """Return the tokenizer of a model's files, as transformers reads it."""
    vocabulary = files.first_of(
        *VOCABULARY_FILES
    )  # Without one, transformers makes up an empty one.
    companions = [
        name for name in (*TOKENIZER_SETTINGS_FILES, "config.json") if files.optional(name)
    ]
    if vocabulary.name == "tokenizer.json" and not companions:
        return _from_file(vocabulary)
    transformers = import_transformers(f"The tokenizer of {files.folder}")
    try:
        loaded = _auto_tokenizer(transformers, files)
        if not loaded.is_fast:
            raise ValueError(f"{type(loaded).__name__} is not built on the tokenizers library")
        if vocabulary.name == "tokenizer.json" and _is_rebuilt_as_another(loaded, vocabulary):
            loaded = _loaded(transformers.PreTrainedTokenizerFast, files)
    except Exception as error:  # The libraries raise no narrower type.
        reason = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        if "trust_remote_code" in reason:  # That advice is of no use here.
            reason = "it has code of its own, which burnjax never runs"
        raise InputError(f"Cannot use the tokenizer of {files.folder}: {reason}.") from None
    return PretrainedTokenizer(
        json.loads(loaded.backend_tokenizer.to_str()),
        loaded.pad_token_id,
        {
            **loaded.special_tokens_map,
            "chat_template": loaded.chat_template,
            "split_special_tokens": loaded.split_special_tokens,
        },
    )


def _auto_tokenizer(transformers: Any, files: Files) -> Any:
    fields = files.settings("config.json")
    named = files.settings("tokenizer_config.json").get("tokenizer_class")
    if named == "SiglipTokenizer" and files.optional("tokenizer.json"):  # It needs sentencepiece.
        return _siglip_tokenizer(transformers, files)
    if fields.get("model_type") in transformers.CONFIG_MAPPING:
        return _loaded(transformers.AutoTokenizer, files)
    # transformers may fail on the config.json of a family that it lacks, and has no use for it.
    usual = fields.get("tokenizer_class") or "PreTrainedTokenizerFast"
    config = transformers.PreTrainedConfig(tokenizer_class=usual)
    return _loaded(transformers.AutoTokenizer, files, config=config)


def _siglip_tokenizer(transformers: Any, files: Files) -> Any:
    """Its tokenizer.json keeps three marks of the punctuation that SiglipTokenizer removes."""
    from tokenizers import Regex, normalizers

    loaded = _loaded(transformers.PreTrainedTokenizerFast, files)
    steps = normalizers.Replace(Regex("[/<>]"), ""), loaded.backend_tokenizer.normalizer
    loaded.backend_tokenizer.normalizer = normalizers.Sequence([*filter(None, steps)])
    return loaded


def _loaded(cls: Any, files: Files, **options: Any) -> Any:
    name = files.folder.as_posix() if files.commit else files.folder.absolute()
    # These two judge config.json for a model of transformers, which is never built.
    with muted("transformers.configuration_utils", "transformers.modeling_rope_utils"):
        return cls.from_pretrained(
            name, revision=files.commit, local_files_only=True, trust_remote_code=False, **options
        )


def _is_rebuilt_as_another(loaded: Any, path: Path) -> bool:
    """transformers forces a file into its model's usual algorithm, which garbles one's own."""
    own = json.loads(path.read_bytes())["model"].get("type")
    return own not in (None, type(loaded.backend_tokenizer.model).__name__)


def _from_file(path: Path) -> PretrainedTokenizer:
    try:
        settings = dict(json.loads(path.read_bytes()))
        return PretrainedTokenizer(settings, (settings.get("padding") or {}).get("pad_id"), {})
    except (OSError, ValueError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).rstrip(".")
        raise InputError(f"Cannot use {path} as a tokenizer.json: {reason}.") from None


_BUILT_IN: dict[str, Callable[[Iterable[str]], Tokenizer]] = {
    # Words seen once become the unknown token, so that it gets trained too.
    "word": lambda texts: WordTokenizer.fit(texts, min_count=2),
    "byte": lambda texts: ByteTokenizer(),
    "character": CharacterTokenizer,
}
TOKENIZER_NAMES = tuple(_BUILT_IN)  # Any other string is a path.


def make_tokenizer(
    name_or_path: str | PathLike[str], texts: Iterable[str], names: Sequence[str] = TOKENIZER_NAMES
) -> Tokenizer:
    """Fit a built-in tokenizer, one of `names`, on the training `texts`, or else load a file."""
    if isinstance(name_or_path, str) and name_or_path in names:
        return _BUILT_IN[name_or_path](texts)
    if not os.path.exists(name_or_path):  # noqa: PTH110  # Unlike pathlib's, it never raises.
        raise InputError(
            f"Got the tokenizer {str(name_or_path)!r}, but expected {', '.join(map(repr, names))}, "
            "or the path of a tokenizer.json or its folder."
        )
    return load_tokenizer(name_or_path)
