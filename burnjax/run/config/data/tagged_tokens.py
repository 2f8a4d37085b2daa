"""Words with a tag each, for a token classifier."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from burnjax._utils.packing import IGNORED_LABEL
from burnjax.core import InputError
from burnjax.core.errors import suggest
from burnjax.data._internal import Column, Table
from burnjax.run.config.data.base import DataRequirements, PreparedData
from burnjax.run.config.data.sequence_table import SequenceTable, texts_in, tokenizer_facts
from burnjax.run.examples import Example
from burnjax.run.preprocessing import Preprocessing

_DEFAULT_LENGTH, _MAX_TAGS = 512, 10_000


class TaggedTokens(SequenceTable):
    """A table of [sentences with a tag for each word](text-tasks.md#tagged-tokens)."""

    _usual_names: ClassVar[Mapping[str, Sequence[str]]] = {
        "words": ("tokens", "words"),
        "tags": ("tags", "ner_tags", "labels"),
    }
    _task: ClassVar[str] = "token_classification"
    _example_model: ClassVar[str] = "google-bert/bert-base-cased"

    words: str | None = Field(
        default=None,
        description="The column of words: lists, or texts with spaces between them. By default, "
        "the one named `tokens` or `words`.",
    )
    tags: str | None = Field(
        default=None,
        description="The column of their tags. By default, the one named `tags`, `ner_tags` or "
        "`labels`.",
    )
    tag_names: tuple[str, ...] = Field(
        default=(), description="The names of the tags, if the file numbers them from 0."
    )

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        prepared = super().prepare(requirements)
        labels = {
            k: np.concatenate([x.labels for x in rows]) for k, rows in prepared.splits.items()
        }
        targets = {split: x[x != IGNORED_LABEL] for split, x in labels.items()}
        return dataclasses.replace(prepared, targets=targets)

    def _preprocessing(self, tables: Sequence[Table], needs: DataRequirements) -> Preprocessing:
        found = {tag for x in tables for row in _lists(self._column(x, "tags")) for tag in row}
        are_numbers = all(tag.isdecimal() for tag in found)
        tags = self.tag_names or sorted(found, key=int if are_numbers else _outside_first)
        if not 2 <= len(set(tags)) == len(tags) <= _MAX_TAGS:
            raise InputError(
                f"Got {len(tags):,} tags, such as {list(tags[:5])}, but expected 2 to "
                f"{_MAX_TAGS:,} different ones. Check data.tags and data.tag_names."
            )
        source: Any = needs.pretrained
        own = source.config(next(iter(source.family.architectures.values())))
        limit = needs.max_length or source.family.max_length(own) or _DEFAULT_LENGTH
        facts: dict[str, Any] = tokenizer_facts(needs.tokenizer) | {"classes": tags}
        return Preprocessing(self._task, input_shape=(limit,), variable_length=True, **facts)

    def _examples(
        self, inputs: Column, targets: Column | None, preprocessing: Preprocessing
    ) -> list[Example]:
        examples, limit = [], preprocessing.input_shape[0]
        for line, words in zip(inputs.lines, _lists(inputs), strict=True):
            tokens, starts = _tokenized(preprocessing.text_tokenizer, words)
            if len(tokens) > limit:
                raise InputError(
                    f"{inputs.path}: row {line} has {len(tokens):,} tokens, but the model's limit "
                    f"is {limit:,}. Split it into sentences."
                )
            examples.append(Example(tokens, word_starts=starts))
        return examples if targets is None else self._tagged(examples, targets, preprocessing)

    def _tagged(
        self, examples: list[Example], column: Column, preprocessing: Preprocessing
    ) -> list[Example]:
        """Only a word's first token has a label."""
        classes, tagged = preprocessing.classes, []
        numbers = {str(number): number for number in range(len(self.tag_names))}
        numbers |= {tag: number for number, tag in enumerate(classes)}
        for example, line, tags in zip(examples, column.lines, _lists(column), strict=True):
            place, starts = f"{column.path}: row {line}", example.word_starts
            if len(tags) != len(starts):
                raise InputError(
                    f"{place} has {len(starts):,} words and {len(tags):,} tags, but expected a "
                    "tag for each word."
                )
            if unknown := [tag for tag in tags if tag not in numbers]:
                raise InputError(
                    f"{place} has the tag {unknown[0]!r:.60}, which the run lacks. "
                    + suggest(unknown[0], classes)
                )
            labels = np.full(len(example.input_ids), IGNORED_LABEL, np.int32)
            labels[starts[starts >= 0]] = np.array([numbers[tag] for tag in tags])[starts >= 0]
            tagged.append(dataclasses.replace(example, labels=labels))
        return tagged


def _outside_first(tag: str) -> tuple[bool, str, str]:
    return tag != "O", tag[2:] if tag[1:2] == "-" else tag, tag


def _lists(column: Column) -> list[list[str]]:
    if not column.is_opaque:
        column.refuse(
            column.matches(r"""^\[\s*(['"].*['"]|\d[\d\s,]*)\]$"""),
            "which spells a list. Save the table as JSON Lines or Parquet, with one type in each "
            "list, or put only spaces between the words.",
        )
        return [text.split() for text in texts_in(column)]
    rows = column.raw.to_pylist()
    for line, row in zip(column.lines, rows, strict=True):
        if not (isinstance(row, list) and row and all(isinstance(x, str | int) for x in row)):
            raise InputError(
                f"{column.path}: row {line}, column {column.name!r} holds {row!r:.60}, but "
                "expected a list of words or of tags, with at least one."
            )
    return [list(map(str, row)) for row in rows]


def _tokenized(tokenizer: Any, words: list[str]) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Return a sentence's tokens, and each word's first, or -1 for a word that has none.

    The words are joined by spaces, so that the tokens are those of running text.
    """
    encoding = tokenizer._tokenizer.encode(" ".join(words))
    lengths = np.array([len(word) for word in words])
    word_ends = np.cumsum(lengths + 1) - 1
    places = np.flatnonzero([x is not None for x in encoding.sequence_ids])
    starts, ends = np.array(encoding.offsets, int).reshape(-1, 2)[places].T
    first = np.searchsorted(ends, word_ends - lengths, "right")
    is_inside = (np.append(starts, np.inf)[first] < word_ends) & (lengths > 0)
    return np.array(encoding.ids, np.int32), np.where(is_inside, np.append(places, -1)[first], -1)
