"""`burnjax generate`."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from burnjax import nn
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data import Tokenizer
from burnjax.data._internal import PretrainedTokenizer
from burnjax.models._internal import chat_prompt, find_pretrained
from burnjax.run.tasks import task_of
from burnjax.run.trained import load_run

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclasses.dataclass(frozen=True)
class _Writer:
    model: Any
    tokenizer: Tokenizer
    pretrained: str | None
    stop_tokens: list[int]
    continues_prompt: bool = True  # An encoder-decoder answers it.


def generate(
    source: Path,
    prompt: str,
    tokens: int,
    seed: int,
    *,
    chat: bool = False,
    system: str | None = None,
    quantize: int | None = None,
    **sampling: Any,
) -> Iterator[str]:
    """Yield the prompt, if the model continues it, and then the text as it is written."""
    if system is not None and not chat:
        raise InputError("--system needs --chat.")
    writer = _from_hub(str(source)) if _is_pretrained(source) else _from_run(source)
    model, tokenizer = writer.model, writer.tokenizer
    if chat:
        if writer.pretrained is None:
            raise InputError(f"--chat needs a pretrained model's template, but {source} has none.")
        turns = {"system": system, "user": prompt}
        messages = [{"role": role, "content": x} for role, x in turns.items() if x is not None]
        start = tokenizer.encode(chat_prompt(find_pretrained(writer.pretrained), messages))
    elif isinstance(tokenizer, PretrainedTokenizer) and _is_pretrained(source):  # A run saw none.
        start = tokenizer.encode_with_special_tokens(prompt or "\n")
    else:
        start = tokenizer.encode(prompt or "\n")
    if not len(start):
        raise InputError(f"The prompt {prompt!r} has no tokens. Give another as --prompt.")
    if unknown := tokenizer.count_unknown(start) * bool(prompt):
        logger.warning("Tokens of the prompt that the model does not know: %s.", unknown)
    continues, stops = writer.continues_prompt and not chat, writer.stop_tokens
    try:
        model = nn.quantize(model, quantize) if quantize else model
        steps = model.stream(
            start[None], tokens, key=jax.random.key(seed), stop_tokens=stops, **sampling
        )
        drawn = (token for x in steps if (token := x.item()) not in stops)
        yield prompt * continues
        yield from _pieces(tokenizer, start.tolist() * continues, drawn)
    except (ValueError, OverflowError) as error:
        raise InputError(str(error)) from None


def _pieces(tokenizer: Tokenizer, tokens: list[int], new: Iterable[int]) -> Iterator[str]:
    """A token's text depends on its neighbours, and may be only a part of a character."""
    text = tokenizer.decode(tokens)
    shown = len(text)
    for token in new:
        if token < tokenizer.vocab_size:  # A model may have spare tokens.
            tokens.append(token)
            text = tokenizer.decode(tokens)
            yield (piece := text.rstrip(_INCOMPLETE)[shown:])
            shown += len(piece)
    yield text[shown:]


def _is_pretrained(source: Path) -> bool:
    """A path into a folder that exists is a mistyped run, and no name to download."""
    if source.exists():
        return (source / "config.json").is_file()
    return len(source.parts) == 2 and not source.parent.exists()


def _from_hub(name: str) -> _Writer:
    source = find_pretrained(name)
    heads = set(source.family.architectures.values())
    if not heads & {"causal_lm", "seq2seq_lm"}:
        raise InputError(f"{name} is a {source.family.model_type} model, which does not generate.")
    tokenizer = PretrainedTokenizer(source.tokenizer())
    model = source.load(source.config()).valid()
    return _Writer(model, tokenizer, name, source.stop_tokens(), "causal_lm" in heads)


def _from_run(run: Path) -> _Writer:
    trained = load_run(run)
    model, preprocessing = trained.model, trained.preprocessing
    if preprocessing.tokenizer is None or task_of(preprocessing).has_targets:
        raise InputError(f"{run} is no language model. For a classifier, use burnjax predict.")
    if not hasattr(model, "stream"):
        raise InputError(
            f"The model of {run} is a {type(model).__name__}, which has no method `stream` to "
            "generate with. Subclass models.Decoder."
        )
    stops = list(getattr(getattr(model, "config", None), "stop_tokens", ()))
    pretrained = trained.config.model.start.pretrained
    return _Writer(model, preprocessing.text_tokenizer, pretrained, stops)
