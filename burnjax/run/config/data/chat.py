"""Conversations, preferences and prompts: the data of post-training."""

import abc
import dataclasses
import datetime
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, PositiveInt

from burnjax import data
from burnjax._utils.encoding import Encoding
from burnjax._utils.files import parse_errors
from burnjax._utils.logging import logger
from burnjax._utils.packing import IGNORED_LABEL
from burnjax.core import InputError
from burnjax.data._internal import (
    CHAT_COLUMNS,
    Chat,
    ChatTemplate,
    FileOptions,
    PretrainedTokenizer,
    chat_of,
    duplicates_note,
    equal_groups,
    grouped_split,
    listed,
    marked,
    pair_of,
    prompt_of,
    read_records,
)
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData
from burnjax.run.config.types import IsPath
from burnjax.run.preprocessing import Preprocessing

_DEFAULT_LENGTH = 2048
_ERRORS_SHOWN, _MANY_ROWS = 5, 10_000
_ALIGNMENT_RATES = 1e-6, 2e-5  # At the rate of chat tuning, the model soon leaves its reference.
_FILE_KEYS = FileOptions.model_fields


@dataclasses.dataclass(frozen=True)
class Examples(Sequence[Any]):
    """A split's examples, and the number of devices that their batches are laid out for."""

    items: list[Any]
    devices: int = 1

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.items[index]


@dataclasses.dataclass(frozen=True)
class _Row:
    examples: list[Any]
    opening: str  # Rows that open alike stay in one split.


class Conversations(DataSection):
    task: ClassVar[str]

    path: str = Field(
        kw_only=True, description="JSON Lines, a JSON array, or a table in any other format."
    )
    valid_path: Annotated[str | None, IsPath()] = Field(
        default=None, description="A file of validation rows."
    )
    length: PositiveInt | None = Field(
        default=None,
        description="The most tokens in a sequence. By default, the model's context length.",
    )
    skip_bad_rows: bool = Field(
        default=False,
        description="Leave out the rows that are malformed, too long or have nothing to score, "
        "with a warning. By default they are errors.",
    )
    chat_template: Annotated[str | None, IsPath()] = Field(
        default=None, description="A Jinja file, in place of the tokenizer's own template."
    )
    tokenizer: Annotated[str | None, IsPath()] = Field(
        default=None, description="A tokenizer's folder. By default, the pretrained model's."
    )
    encoding: Encoding | None = _FILE_KEYS["encoding"]  # type: ignore[assignment]
    delimiter: str | None = _FILE_KEYS["delimiter"]  # type: ignore[assignment]
    quotes: bool = _FILE_KEYS["quotes"]  # type: ignore[assignment]
    header_row: PositiveInt | None = Field(default=None, description="The line of the names.")
    last_row: PositiveInt | None = Field(default=None, description="The last line of data.")
    table: str | None = _FILE_KEYS["table"]  # type: ignore[assignment]
    sheet: str | None = _FILE_KEYS["sheet"]  # type: ignore[assignment]

    @abc.abstractmethod
    def _row(self, record: dict[str, Any], template: ChatTemplate) -> _Row: ...

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        if (preprocessing := requirements.stored) is None or preprocessing.task != self.task:
            preprocessing = self._preprocessing(requirements)
        room = preprocessing.input_shape[0] - requirements.new_tokens
        rows, notes = self._read(Path(self.path), preprocessing, room)
        if self.valid_path is not None:
            held, more = self._read(Path(self.valid_path), preprocessing, room)
            parts, notes = [rows, held], [*notes, *more]
        else:
            groups = equal_groups(row.opening for row in rows)
            places = grouped_split([0] * len(rows), groups, self.valid_fraction, requirements.seed)
            parts = [[rows[at] for at in part.tolist()] for part in places]
            notes += duplicates_note(groups, "repeat another's prompt")
        splits = {
            name: Examples([x for row in part for x in row.examples], requirements.devices)
            for name, part in zip(("train", "valid"), parts, strict=True)
            if part
        }
        contents = [x for split in splits.values() for item in split for x in _contents(item)]
        notes += self._notes(splits["train"], preprocessing.text_tokenizer)
        return PreparedData(splits, preprocessing, contents, notes)

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        own = self.model_copy(update={"last_row": self.last_row if "last_row" in given else None})
        rows, notes = own._read(path, preprocessing, self.length or preprocessing.input_shape[0])
        return Examples([x for row in rows for x in row.examples]), notes

    def _preprocessing(self, requirements: DataRequirements) -> Preprocessing:
        tokenizer = (
            data.load_tokenizer(self.tokenizer) if self.tokenizer else requirements.tokenizer
        )
        if not isinstance(tokenizer, PretrainedTokenizer):
            raise InputError(
                "Conversations need a pretrained tokenizer. Set model.pretrained to a language "
                "model, or data.tokenizer to a tokenizer's folder."
            )
        if self.chat_template is not None:
            with parse_errors(path := Path(self.chat_template), "a chat template in UTF-8"):
                tokenizer = tokenizer.with_chat_template(path.read_text("utf-8-sig"))
        today = datetime.date.today()
        try:
            end_token = ChatTemplate(tokenizer, today).end_token
        except InputError as error:
            raise InputError(f"Cannot find the token that ends an answer: {error}.") from None
        length = self.length or requirements.max_length or requirements.context or _DEFAULT_LENGTH
        return Preprocessing(
            self.task,
            input_shape=(length,),
            vocab_size=tokenizer.vocab_size,
            tokenizer=json.loads(tokenizer.to_json()),
            template_date=today.isoformat(),
            end_token=end_token,
        )

    def _read(
        self, path: Path, preprocessing: Preprocessing, limit: int
    ) -> tuple[list[_Row], list[str]]:
        options = {key: x for key, x in self if key in _FILE_KEYS}
        if path != Path(self.path) and str(path) == self.valid_path:
            options["last_row"] = None
        records, notes = read_records(path, options, CHAT_COLUMNS)
        if len(records) >= _MANY_ROWS:
            logger.info(f"Tokenizing the {len(records):,} rows of {path}.")
        date = datetime.date.fromisoformat(preprocessing.template_date or "")
        template, rows, errors = ChatTemplate(preprocessing.text_tokenizer, date), [], {}
        for line, record in records.items():
            try:
                row = self._row(record, template)
                longest = max(len(x["input_ids"]) for each in row.examples for x in _sides(each))
                if longest > limit:
                    raise InputError(self._too_long(longest, limit))
                rows.append(row)
            except InputError as error:
                errors[line] = f"row {line}: {str(error).rstrip('.')}."
                if len(errors) == _ERRORS_SHOWN and not self.skip_bad_rows:
                    break
        if errors and not (self.skip_bad_rows and rows):
            advice = "Mend them" + ", or set data.skip_bad_rows = true" * (not self.skip_bad_rows)
            shown = [*errors.values()][:_ERRORS_SHOWN]
            raise InputError(
                "\n  ".join([f"{path} has rows that cannot be used. {advice}.", *shown])
            )
        if errors:
            logger.warning(
                f"Left out {len(errors):,} of the {len(records):,} rows of {path}: "
                f"{listed(map(str, errors), 20)}. The first is {next(iter(errors.values()))}"
            )
        return rows, list(notes)

    def _too_long(self, count: int, limit: int) -> str:
        return f"it has {count:,} tokens, but the limit is {limit:,} (data.length)"

    def _notes(self, examples: Examples, tokenizer: data.Tokenizer) -> list[str]:
        sides = [side for example in examples for side in _sides(example)]
        total = sum(len(side["labels"]) for side in sides)
        scored = sum(np.count_nonzero(side["labels"] != IGNORED_LABEL) for side in sides)
        return [
            f"Training on {total:,} tokens, of which {scored:,} are scored. Here they are marked "
            f"⟦so⟧:\n{marked(sides[0], tokenizer)}"
        ]


class _Packed(Conversations):
    packing: bool = Field(
        default=True,
        description="Lay a batch's sequences end to end, and not in padded rows. The loss is the "
        "same.",
    )

    def loader(
        self, dataset: Any, preprocessing: Preprocessing, batch_size: int, seed: int | None = None
    ) -> data.DataLoader:
        options = {"devices": dataset.devices, "packing": self.packing}
        return data.packing_loader(
            dataset, batch_size, shuffle=seed is not None, seed=seed or 0, **options
        )


class Chats(_Packed):
    """`messages`, or a `prompt` and a `completion`. See [Post-training](post-training.md)."""

    task = "chat"

    def _row(self, record: dict[str, Any], template: ChatTemplate) -> _Row:
        chat = chat_of(record)
        return _Row(template.scored(chat), _opening(chat))


class Preferences(_Packed):
    """A `prompt` with a `chosen` and a `rejected` answer, for [DPO](post-training.md#dpo)."""

    task, learning_rates = "dpo", _ALIGNMENT_RATES

    def _row(self, record: dict[str, Any], template: ChatTemplate) -> _Row:
        chats = pair_of(record)
        chosen, rejected = map(template.scored, chats)
        if len(chosen) > 1 or len(rejected) > 1:
            raise InputError("an answer has several turns, and the template rewrites earlier ones")
        return _Row([{"chosen": chosen[0], "rejected": rejected[0]}], _opening(chats[0]))


class Prompts(Conversations):
    """A `prompt`, and any columns for the reward of [GRPO](post-training.md#grpo)."""

    task, learning_rates = "grpo", _ALIGNMENT_RATES

    def _row(self, record: dict[str, Any], template: ChatTemplate) -> _Row:
        chat = prompt_of(record)
        if not len(tokens := template.prompt(chat)):
            raise InputError("its prompt has no tokens")
        prompt = record.get("prompt") or chat.messages[-1]["content"]
        return _Row([record | {"prompt": prompt, "input_ids": tokens}], _opening(chat))

    def loader(
        self, dataset: Any, preprocessing: Preprocessing, batch_size: int, seed: int | None = None
    ) -> data.DataLoader:
        names = dict.fromkeys(name for row in dataset for name in row)  # The reward gets them all.
        return data.DataLoader(
            dataset,
            batch_size,
            shuffle=seed is not None,
            seed=seed or 0,
            batcher=lambda rows: [names | row for row in rows],
        )

    def _too_long(self, count: int, limit: int) -> str:
        return (
            f"its prompt has {count:,} tokens, but data.length less train.max_new_tokens leaves "
            f"{max(limit, 0):,}"
        )

    def _notes(self, examples: Examples, tokenizer: data.Tokenizer) -> list[str]:
        return [f"The model continues prompts such as:\n{marked(examples[0], tokenizer)}"]


def _sides(example: Any) -> list[Any]:
    return [example] if "input_ids" in example else list(example.values())


def _contents(example: Any) -> list[Any]:
    values = (x for side in _sides(example) for x in side.values())
    return [x if isinstance(x, np.ndarray) else repr(x) for x in values]


def _opening(chat: Chat) -> str:
    """Return what the assistant's last turn answers."""
    roles = [message["role"] for message in chat.messages]
    answers = [at for at, role in enumerate(roles) if role == "assistant" and at >= chat.start]
    texts = (message["content"] for message in chat.messages[: max(answers, default=len(roles))])
    return " ".join(" ".join(texts).casefold().split())
