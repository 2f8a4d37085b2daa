"""A language model with its tokenizer, which turns prompts into texts for `burnjax generate`."""

import dataclasses
import datetime
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data import Tokenizer
from burnjax.data._internal import Chat, ChatTemplate, PretrainedTokenizer
from burnjax.models._internal import find_pretrained
from burnjax.run.tasks import task_of
from burnjax.run.tasks.sequences import SequenceTask
from burnjax.run.trained import load_run

Tokens = NDArray[np.int32]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_DEFAULT_TOKENS = 200
_MAX_TOKENS_HELD = 64


@dataclasses.dataclass(frozen=True)
class Writer:
    """A model, and how it is to write.

    Attributes:
        continues_prompt: False for an encoder-decoder, which answers it.
        adds_special_tokens: False for a run on a text, whose rows began with none.
        tokens: The most new tokens, in place of the generation config's.
        sampling: The options of the model's `generate`.
    """

    model: Any
    tokenizer: Tokenizer
    continues_prompt: bool = True
    adds_special_tokens: bool = True
    tokens: int | None = None
    sampling: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, source: Path, revision: str | None, base: str | None, chat: bool) -> Self:
        if revision is not None and source.exists():
            raise InputError(f"--revision is for a name on the Hub, but {source} is a folder.")
        if base is not None or _is_pretrained(source):
            writer = cls._from_hub(source, revision, base)
        else:
            writer = cls._from_run(source, chat)
        if chat and not isinstance(writer.tokenizer, PretrainedTokenizer):
            raise InputError(f"--chat needs a pretrained model's template, but {source} has none.")
        if chat and writer._template.is_plain:
            raise InputError(f"{source} has no chat template. Leave out --chat.")
        return writer

    @classmethod
    def _from_hub(cls, name: Path, revision: str | None, base: str | None) -> Self:
        source = find_pretrained(name.as_posix(), revision, base)
        family, heads = source.family, set(source.family.architectures.values())
        if not heads & {"causal_lm", "seq2seq_lm"}:
            raise InputError(f"{name} is a {family.model_type} model, which does not generate.")
        tokenizer = source.tokenizer()
        model = source.load(source.config()).valid()
        return cls(model, tokenizer, "causal_lm" in heads)

    @classmethod
    def _from_run(cls, run: Path, chat: bool) -> Self:
        trained = load_run(run)
        model, preprocessing = trained.model, trained.preprocessing
        if isinstance(task_of(preprocessing), SequenceTask):
            raise InputError(f"{run} answers a table's rows. Use burnjax predict.")
        if preprocessing.tokenizer is None and trained.config.kinds["data"] == "tokens":
            raise InputError(
                f"{run} was trained on tokens without data.tokenizer, so it cannot read a text. In "
                "Python, models.from_pretrained loads it, and its generate takes tokens."
            )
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
        return cls(model, tokenizer, adds_special_tokens=preprocessing.end_token is not None)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, datetime.date.today())

    def encode(self, prompt: str | Chat) -> Tokens:
        tokenizer = self.tokenizer
        if isinstance(prompt, Chat):
            try:
                tokens = self._template.prompt(prompt)
            except InputError as error:
                raise InputError(f"Cannot answer the conversation: {error}.") from None
        else:
            encode = tokenizer.encode if self.adds_special_tokens else tokenizer._encode_plain
            tokens = encode(prompt or "\n")
        if not len(tokens):
            raise InputError(f"The prompt {prompt!r} has no tokens. Give another.")
        # Some tokenizers call their end of text unknown too.
        is_checked = prompt and tokenizer.unknown_token != tokenizer.eos_token
        if is_checked and (unknown := tokenizer.count_unknown(tokens)):
            logger.warning("Tokens of the prompt that the model does not know: %s.", unknown)
        return tokens

    def limit(self, prompt: Tokens) -> int:
        """Return the most tokens to write after it."""
        if self.tokens is not None:
            return self.tokens
        config = self.sampling.get("generation_config", self._config_field("generation"))
        if config is None or config.max_new_tokens or not config.max_length:
            return (config and config.max_new_tokens) or _DEFAULT_TOKENS
        if (length := len(prompt) if self.continues_prompt else 1) >= config.max_length:
            raise InputError(
                f"The prompt has {length:,} tokens, but the generation config's max_length is "
                f"{config.max_length:,}. Give --tokens."
            )
        return int(config.max_length - length)

    def stream(self, prompt: Tokens, key: jax.Array) -> Iterator[int]:
        """Return the new tokens as they come, without a stop token."""
        steps = self.model.stream(prompt[None], self.limit(prompt), key=key, **self.sampling)
        return (token for x in steps if (token := x.item()) not in self._stops)

    def batch(self, prompts: Sequence[Tokens], key: jax.Array) -> list[list[int]]:
        """Return each prompt's new tokens, likewise."""
        width, limits = max(map(len, prompts)), [self.limit(prompt) for prompt in prompts]
        tokens = np.stack([np.pad(x, (0, width - len(x)), constant_values=-1) for x in prompts])
        options = {"key": key, "mask_pad": tokens < 0, **self.sampling}
        rows = np.asarray(self.model.generate(tokens.clip(0), max(limits), **options))
        new = rows[:, width:] if self.continues_prompt else rows
        return [
            [token for token in row[:limit].tolist() if token not in self._stops]
            for row, limit in zip(new, limits, strict=True)
        ]

    @property
    def _stops(self) -> Sequence[int]:
        return self._config_field("stop_tokens") or ()

    def _config_field(self, name: str) -> Any:
        return getattr(getattr(self.model, "config", None), name, None)


def pieces(tokenizer: Tokenizer, before: list[int], new: Iterable[int]) -> Iterator[str]:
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
        return any((source / name).is_file() for name in ("config.json", "adapter_config.json"))
    return len(source.parts) == 2 and not source.parent.exists()
