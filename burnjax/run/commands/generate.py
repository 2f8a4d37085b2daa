"""`burnjax generate`."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from burnjax import models, nn
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data import Tokenizer
from burnjax.data._internal import PretrainedTokenizer
from burnjax.models._internal import find_pretrained
from burnjax.run.tasks import task_of
from burnjax.run.tasks.sequences import Generating
from burnjax.run.trained import load_run

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_DEFAULT_TOKENS = 200
_MAX_TOKENS_HELD = 64


@dataclasses.dataclass(frozen=True)
class _Writer:
    model: Any
    tokenizer: Tokenizer
    continues_prompt: bool = True  # An encoder-decoder answers it.


def generate(
    source: Path,
    prompt: str,
    tokens: int | None,
    seed: int,
    *,
    chat: bool = False,
    system: str | None = None,
    quantize: int | None = None,
    revision: str | None = None,
    ignore_generation_config: bool = False,
    **sampling: Any,
) -> Iterator[str]:
    """Yield the prompt, if the model continues it, and then the text as it is written."""
    if system is not None and not chat:
        raise InputError("--system needs --chat.")
    if revision is not None and source.exists():
        raise InputError(f"--revision is for a name on the Hub, but {source} is a folder.")
    _check_is_text("--prompt", prompt)
    _check_is_text("--system", system or "")
    is_pretrained = _is_pretrained(source)
    writer = _from_hub(source, revision) if is_pretrained else _from_run(source, chat)
    model, tokenizer = writer.model, writer.tokenizer
    if chat:
        if not isinstance(tokenizer, PretrainedTokenizer):
            raise InputError(f"--chat needs a pretrained model's template, but {source} has none.")
        turns = {"system": system, "user": prompt}
        messages = [{"role": role, "content": x} for role, x in turns.items() if x is not None]
        start = tokenizer.encode_chat(messages, source)
    else:  # A run's rows began with no special token.
        start = (tokenizer.encode if is_pretrained else tokenizer._encode_plain)(prompt or "\n")
    if not len(start):
        raise InputError(f"The prompt {prompt!r} has no tokens. Give another as --prompt.")
    # Some tokenizers call their end of text unknown too.
    if (
        prompt
        and tokenizer.unknown_token != tokenizer.eos_token
        and (unknown := tokenizer.count_unknown(start))
    ):
        logger.warning("Tokens of the prompt that the model does not know: %s.", unknown)
    if ignore_generation_config:
        sampling["generation_config"] = models.GenerationConfig()
    if tokens is None:
        own = sampling.get("generation_config", _config_field(model, "generation"))
        tokens = _default_tokens(own, len(start) if writer.continues_prompt else 1)
    continues = writer.continues_prompt and not chat
    stops = _config_field(model, "stop_tokens") or ()
    try:
        model = nn.quantize(model, quantize) if quantize else model
        given = {name: x for name, x in sampling.items() if x is not None}
        steps = model.stream(start[None], tokens, key=jax.random.key(seed), **given)
        drawn = (token for x in steps if (token := x.item()) not in stops)
        yield prompt * continues
        yield from _pieces(tokenizer, start.tolist() * continues, drawn)
    except (ValueError, OverflowError) as error:
        raise InputError(str(error)) from None


def _check_is_text(flag: str, text: str) -> None:
    """Python keeps an argument's undecodable bytes as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{flag} is not UTF-8 text, at character {error.start + 1}. Convert it to UTF-8."
        ) from None


def _config_field(model: Any, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, None)


def _default_tokens(config: models.GenerationConfig | None, length: int) -> int:
    if config is None or config.max_new_tokens or not config.max_length:
        return (config and config.max_new_tokens) or _DEFAULT_TOKENS
    if length >= config.max_length:
        raise InputError(
            f"The prompt has {length:,} tokens, but the generation config's max_length is "
            f"{config.max_length:,}. Give --tokens."
        )
    return config.max_length - length


def _pieces(tokenizer: Tokenizer, before: list[int], new: Iterable[int]) -> Iterator[str]:
    """A token's text depends on the one before, and may be only a part of a character.

    So tokens are held until they end in a whole character, and are decoded after the last piece's.
    """
    held: list[int] = []

    def text() -> str:
        return tokenizer.decode(before + held)[len(tokenizer.decode(before)) :]

    for token in new:
        if token < tokenizer.vocab_size:  # A model may have spare tokens.
            held.append(token)
            if (piece := text()).endswith(_INCOMPLETE) and len(held) < _MAX_TOKENS_HELD:
                yield ""
                continue
            before, held = before if held == [tokenizer.pad_token] else held, []
            yield piece
    yield text()


def _is_pretrained(source: Path) -> bool:
    """A path into a folder that exists is a mistyped run, and no name to download."""
    if source.exists():
        return (source / "config.json").is_file()
    return len(source.parts) == 2 and not source.parent.exists()


def _from_hub(name: Path, revision: str | None) -> _Writer:
    source = find_pretrained(name.as_posix(), revision)
    heads = set(source.family.architectures.values())
    if not heads & {"causal_lm", "seq2seq_lm"}:
        raise InputError(f"{name} is a {source.family.model_type} model, which does not generate.")
    tokenizer = source.tokenizer()
    model = source.load(source.config()).valid()
    return _Writer(model, tokenizer, "causal_lm" in heads)


def _from_run(run: Path, chat: bool) -> _Writer:
    trained = load_run(run)
    model, preprocessing = trained.model, trained.preprocessing
    if isinstance(task_of(preprocessing), Generating):
        raise InputError(f"{run} answers a table's rows. Use burnjax predict.")
    if preprocessing.tokenizer is None or task_of(preprocessing).has_targets:
        raise InputError(f"{run} is no language model. For a classifier, use burnjax predict.")
    if not hasattr(model, "stream"):
        raise InputError(
            f"The model of {run} is a {type(model).__name__}, which has no method `stream` to "
            "generate with. Subclass models.Decoder."
        )
    tokenizer, start = preprocessing.text_tokenizer, trained.config.model.start
    lacks_options = not isinstance(tokenizer, PretrainedTokenizer) or not tokenizer.options
    if chat and lacks_options and start.pretrained:  # Earlier releases stored no template.
        options = find_pretrained(start.pretrained, start.revision).tokenizer().options
        tokenizer = PretrainedTokenizer(tokenizer._arguments()["settings"], None, options)
    return _Writer(model, tokenizer)
