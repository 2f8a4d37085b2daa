"""Pairs of texts, for an encoder-decoder."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from burnjax._utils.logging import logger
from burnjax.data._internal import Column, Table
from burnjax.run import texts
from burnjax.run.config.data.base import DataRequirements
from burnjax.run.config.data.sequence_table import SequenceTable, texts_in, tokenizer_facts
from burnjax.run.examples import Example
from burnjax.run.preprocessing import Preprocessing

_DEFAULT_LENGTH, _MAX_TARGET_LENGTH = 512, 2048


class Seq2Seq(SequenceTable):
    """A table of [text pairs](text-tasks.md#text-pairs), for T5."""

    _usual_names: ClassVar[Mapping[str, Sequence[str]]] = {
        "source": ("source", "input", "text", "prompt"),
        "target": ("target", "output", "summary", "completion"),
    }
    _task: ClassVar[str] = "seq2seq"
    _example_model: ClassVar[str] = "google/flan-t5-small"

    source: str | None = Field(
        default=None,
        description="The column that the model reads. By default, the one named `source`, "
        "`input`, `text` or `prompt`.",
    )
    target: str | None = Field(
        default=None,
        description="The column that it writes. By default, the one named `target`, `output`, "
        "`summary` or `completion`.",
    )
    prefix: str = Field(default="", description="Goes before each source, as in `summarize: `.")

    def _preprocessing(self, tables: Sequence[Table], needs: DataRequirements) -> Preprocessing:
        shape = (needs.max_length or _DEFAULT_LENGTH,)
        return Preprocessing(self._task, input_shape=shape, **tokenizer_facts(needs.tokenizer))

    def _examples(
        self, inputs: Column, targets: Column | None, preprocessing: Preprocessing
    ) -> list[Example]:
        tokenizer, limit = preprocessing.text_tokenizer, preprocessing.input_shape[0]
        sources = [self.prefix + text for text in texts_in(inputs)]
        are_cut = texts.warn_of_truncation(
            texts.token_counts(sources, preprocessing), preprocessing
        )
        rows = [
            (tokenizer._row(x, limit), cut)
            for x, cut in zip(sources, are_cut.tolist(), strict=True)
        ]
        _warn_of_unknown(inputs, [tokens for tokens, _ in rows], tokenizer, "read")
        if targets is None:
            return [Example(tokens, is_truncated=cut) for tokens, cut in rows]
        written = texts_in(targets)
        labels = [_with_end(tokenizer, tokenizer.encode(text)) for text in written]
        targets.refuse(
            np.array([len(x) > _MAX_TARGET_LENGTH for x in labels]),
            f"which has more than {_MAX_TARGET_LENGTH:,} tokens. Split the row, or delete it.",
        )
        _warn_of_unknown(targets, labels, tokenizer, "write")
        return [
            Example(tokens, labels=own, target=text, is_truncated=cut)
            for (tokens, cut), own, text in zip(rows, labels, written, strict=True)
        ]


def _warn_of_unknown(column: Column, rows: list[Any], tokenizer: Any, verb: str) -> None:
    if (is_lost := np.array([tokenizer.count_unknown(x) > 0 for x in rows])).any():
        logger.warning(
            f"{is_lost.sum():,} of {len(rows):,} texts have characters that the tokenizer lacks, "
            f"so the model cannot {verb} them: {column.first(is_lost)}."
        )


def _with_end(tokenizer: Any, tokens: Any) -> Any:
    """Without its end token, a target would never teach the model to stop."""
    has_end = tokenizer.eos_token is None or tokens[-1:].tolist() == [tokenizer.eos_token]
    return tokens if has_end else np.append(tokens, np.int32(tokenizer.eos_token))
