"""A tokenizer, its chat template and a model's stop tokens, as llama.cpp reads them."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from burnjax._utils.logging import logger

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTE_NAME, _SPACE = re.compile(r"<0x[0-9A-F]{2}>"), "\N{LOWER ONE EIGHTH BLOCK}"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A file only names its pre-tokenizer. These are llama.cpp's names, by the steps that split a text,
# and by whether a word that is in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_WORDS + r"\p{N}" + _REST,), False): "qwen2",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), False): "dbrx",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_TEKKEN,), True): "tekken",
}


def describe_tokenizer(writer: Any, tokenizer: Any, vocab_size: int, stops: Sequence[int]) -> None:
    """`tokenizer` is a `PretrainedTokenizer`, and `vocab_size` the model's."""
    settings = json.loads(tokenizer._tokenizer.to_str())  # With all defaults filled in.
    model, options = settings["model"], tokenizer.options or {}
    if model["type"] != "BPE":
        raise _lacks(f"is a {model['type']} one, and no BPE")
    ids = model["vocab"] | {x["content"]: x["id"] for x in settings["added_tokens"]}
    tokens, kinds = _tokens(settings, vocab_size)
    steps = [*_steps(settings["normalizer"]), *_steps(settings["pre_tokenizer"])]
    if any(step["type"] == "ByteLevel" for step in steps):
        _describe_byte_level(writer, model, steps)
    elif not steps and list(model["vocab"]) == [f"<0x{byte:02X}>" for byte in range(256)]:
        _describe_bpe(writer, "gpt-2", [])  # A run's byte tokenizer.
        tokens[:256], kinds[:256] = _byte_level_alphabet(), [_NORMAL] * 256
        stops = stops or [0xFF]  # It needs one, and no UTF-8 text has this byte.
    else:
        _describe_sentencepiece(writer, model, steps, tokens)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    names = {role: options.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")}
    special = {role: ids[x] for role, x in names.items() if ids.get(x, vocab_size) < vocab_size}
    _describe_special_tokens(writer, tokenizer, special, [x for x in stops if x < vocab_size])
    if isinstance(template := options.get("chat_template"), dict):
        template = [{"name": name, "template": x} for name, x in template.items()]
    if template:
        writer.add_chat_template(template)


def _lacks(what: str) -> ValueError:
    return ValueError(f"The model's tokenizer {what}, so llama.cpp would give other tokens.")


def _tokens(settings: dict[str, Any], vocab_size: int) -> tuple[list[str], list[int]]:
    """Return a text and a type for each row of the embedding, which may have spare ones."""
    model, rows = settings["model"], {}
    for text, id in model["vocab"].items():
        is_byte = model["byte_fallback"] and _BYTE_NAME.fullmatch(text)
        rows[id] = text, _BYTE if is_byte else _NORMAL
    for added in settings["added_tokens"]:
        kind = _CONTROL if added["special"] else _USER_DEFINED
        is_unknown = model["byte_fallback"] and added["content"] == model["unk_token"]
        rows[added["id"]] = added["content"], _UNKNOWN if is_unknown else kind
    listed = [rows.get(id, (f"[PAD{id}]", _UNUSED)) for id in range(vocab_size)]
    return [text for text, _ in listed], [kind for _, kind in listed]


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part is not None and part["type"] == "Sequence":
        for each in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(each)
    elif part is not None and part["type"] != "NFC":  # Nearly all text is in that form already.
        yield part


def _describe_byte_level(writer: Any, model: dict[str, Any], steps: list[dict[str, Any]]) -> None:
    splits = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits_words}:
                splits += ["ByteLevel"] * splits_words
            case {"type": "Digits", "individual_digits": True}:
                splits.append("Digits")
            case {"behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
                splits.append(pattern)
            case _:
                raise _lacks(f"has the step {step}")
    if (name := _PRE_TOKENIZERS.get((tuple(splits), model["ignore_merges"]))) is None:
        raise _lacks(f"splits by {splits}, with ignore_merges={model['ignore_merges']}")
    _describe_bpe(writer, name, _merges(model))


def _describe_bpe(writer: Any, pre_tokenizer: str, merges: list[list[str]]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    # It needs a merge. This one never applies, since no byte is spelled so.
    writer.add_token_merges([" ".join(pair) for pair in merges or [[_SPACE, _SPACE]]])


def _byte_level_alphabet() -> list[str]:
    """A byte that would not print as itself takes the next character from 256 on."""
    spare = map(chr, range(256, 512))
    return [x if x.isprintable() and x != " " else next(spare) for x in map(chr, range(256))]


def _describe_sentencepiece(
    writer: Any, model: dict[str, Any], steps: list[dict[str, Any]], tokens: list[str]
) -> None:
    marks_spaces = adds_space = False
    for step in steps:
        match step:
            case {"type": "Metaspace", "replacement": mark, "split": False} if mark == _SPACE:
                marks_spaces, adds_space = True, adds_space or step["prepend_scheme"] != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == _SPACE:
                marks_spaces = True
            case {"type": "Prepend", "prepend": mark} if mark == _SPACE:
                adds_space = True
            case _:
                raise _lacks(f"has the step {step}")
    if not (marks_spaces and model["byte_fallback"]):
        raise _lacks("is neither a byte-level BPE nor SentencePiece's with byte fallback")
    ranks: dict[str, int] = {}  # It merges the pair that makes the token of the highest score.
    for rank, pair in enumerate(merges := _merges(model)):
        ranks.setdefault("".join(pair), rank)
    pairs, known = set(map(tuple, merges)), model["vocab"].keys()
    for token in ranks:
        for halves in ((token[:at], token[at:]) for at in range(1, len(token))):
            if halves not in pairs and set(halves) <= known:
                raise _lacks(f"does not merge {halves} into {token!r}, as SentencePiece would")
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(adds_space)


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [x.split(" ") if isinstance(x, str) else x for x in model["merges"]]


def _describe_special_tokens(
    writer: Any, tokenizer: Any, special: dict[str, int], stops: Sequence[int]
) -> None:
    # A chat template's `eos_token` is the first of these.
    ends = list(dict.fromkeys([special["eos"], *stops] if "eos" in special else stops))
    if not ends:
        raise ValueError("The model has no stop token, without which llama.cpp would choose one.")
    if len(ends) > 3:
        logger.warning("A GGUF file has room for three stop tokens, so it lacks %s.", ends[3:])
    special |= dict(zip(("eos", "eot", "eom"), ends, strict=False))
    plain, whole = tokenizer._encode_plain("a").tolist(), tokenizer.encode("a").tolist()
    before = next((whole[:at] for at in (0, 1) if whole[at : at + len(plain)] == plain), whole)
    after = whole[len(before) + len(plain) :]
    special.setdefault("bos", before[0] if before else special["eos"])
    if before not in ([], [special["bos"]]) or after not in ([], [special["eos"]]):
        raise _lacks("puts other tokens around a text than its bos_token and eos_token")
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    for role, id in special.items():
        getattr(writer, f"add_{role}_token_id")(id)
