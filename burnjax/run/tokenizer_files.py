"""A run's own tokenizer, as the files that transformers reads."""

import json
from typing import Any

from burnjax.data import ByteTokenizer, CharacterTokenizer, Tokenizer, WordTokenizer
from burnjax.data._internal import UNSPACED

_UNKNOWN, _PAD = "<unk>", "<pad>"


def tokenizer_files(tokenizer: Tokenizer, vocab_size: int, max_length: int) -> dict[str, bytes]:
    """`vocab_size` is the model's, which has a row for the pad token only if it was padded."""
    settings = _settings(tokenizer)
    is_built_in = isinstance(tokenizer, ByteTokenizer | CharacterTokenizer | WordTokenizer)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": is_built_in,  # To these, "<pad>" in a text is text.
        **(getattr(tokenizer, "options", None) or {}),
    }
    if (pad := tokenizer.pad_token) < vocab_size:
        has_name = not is_built_in and pad < tokenizer.vocab_size
        config["pad_token"] = tokenizer._decode([pad]) if has_name else _PAD
    files = {"tokenizer.json": settings, "tokenizer_config.json": config}
    return {name: json.dumps(content).encode() for name, content in files.items()}


def vocabulary_of(tokenizer: Tokenizer | bytes) -> dict[int, str]:
    """Return each id's token, of a tokenizer or of a tokenizer.json."""
    settings = _settings(tokenizer) if isinstance(tokenizer, Tokenizer) else json.loads(tokenizer)
    own = settings["model"]["vocab"]  # Unigram's is a list, with scores.
    pairs = own.items() if isinstance(own, dict) else ((x[0], id) for id, x in enumerate(own))
    added = {each["id"]: each["content"] for each in settings.get("added_tokens", ())}
    return {id: token for token, id in pairs} | added


def _settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the tokenizer.json that gives the same ids."""
    if isinstance(tokenizer, ByteTokenizer):
        model = _without_merges([f"<0x{byte:02X}>" for byte in range(256)], byte_fallback=True)
        return {"added_tokens": [], "model": model, "decoder": {"type": "ByteFallback"}}
    if isinstance(tokenizer, CharacterTokenizer):
        model = _without_merges([_UNKNOWN, *tokenizer.characters], unk_token=_UNKNOWN)
        return {"added_tokens": [], "model": model, "decoder": {"type": "Fuse"}}
    if isinstance(tokenizer, WordTokenizer):
        return _word_settings(tokenizer)
    stored = json.loads(tokenizer.to_json())
    unwrapped = {} if stored["kind"] == "pretrained" else {"post_processor": None}
    return dict(stored["settings"]) | unwrapped


def _without_merges(tokens: list[str], **options: Any) -> dict[str, Any]:
    return {"type": "BPE", "vocab": _numbered(tokens), "merges": [], **options}


def _word_settings(tokenizer: WordTokenizer) -> dict[str, Any]:
    letter = r"[\p{L}\p{N}_]"  # Python's `\w`. That of tokenizers takes combining marks too.
    word = rf"(?:(?![{UNSPACED}]){letter})+" if tokenizer.split_cjk else f"{letter}+"
    # Python's `lower` knows that a sigma at the end of a word is another letter.
    sigma = {"Regex": r"(?<=\p{L})\x{3A3}(?!\p{L})"}
    final_sigma = {"type": "Replace", "pattern": sigma, "content": "\u03c2"}
    normalizers = [{"type": "NFC"}, final_sigma, {"type": "Lowercase"}]
    split = {"type": "Split", "pattern": {"Regex": rf"{word}|\S"}, "behavior": "Removed"}
    vocabulary = _numbered([_PAD, _UNKNOWN, *tokenizer.words])
    return {
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": split | {"invert": True},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": _UNKNOWN},
    }


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens)}
