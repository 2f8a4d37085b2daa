"""`burnjax generate`: for one prompt, for a conversation, or for a file of prompts."""

import contextlib
import dataclasses
import importlib
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from burnjax import models, nn
from burnjax._utils.encoding import checked_encoding
from burnjax._utils.files import parse_errors
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data._internal import CHAT_COLUMNS, Chat, prompt_of, read_records
from burnjax.run.writer import Tokens, Writer, pieces

Write = Callable[[str], object]
Row = dict[str, Any]

_BATCH_SIZE = 16
_BATCHES_SORTED = 16  # Prompts of like length share a batch, and answers still come as it goes.


def generate(
    source: Path,
    write: Write,
    *,
    prompt: str = "",
    prompts: Path | None = None,
    batch_size: int | None = None,
    tokens: int | None = None,
    seed: int = 0,
    chat: bool = False,
    system: str | None = None,
    quantize: int | None = None,
    revision: str | None = None,
    base: str | None = None,
    ignore_generation_config: bool = False,
    **sampling: Any,
) -> None:
    """Pass the text to `write` as it comes."""
    if system is not None and not chat:
        raise InputError("--system needs --chat.")
    if batch_size is not None and (prompts is None or batch_size < 1):
        raise InputError(f"Got --batch-size {batch_size}, which needs --prompts, and at least 1.")
    _check_is_text("--prompt", prompt)
    _check_is_text("--system", system or "")
    rows = None if prompts is None else _read_rows(prompts)
    writer = Writer.load(source, revision, base, chat)
    given = {name: x for name, x in sampling.items() if x is not None}
    if ignore_generation_config:
        given["generation_config"] = models.GenerationConfig()
    opening = [] if system is None else [{"role": "system", "content": system}]
    try:
        model = nn.quantize(writer.model, quantize) if quantize else writer.model
        writer = dataclasses.replace(writer, model=model, tokens=tokens, sampling=given)
        key = jax.random.key(seed)
        if rows is not None:
            starts = [_encoded(writer, f"{prompts}: row {at}", x, chat, system) for at, x in rows]
            answers = _in_batches(writer, starts, batch_size or _BATCH_SIZE, key)
            _write_rows(writer, [row for _, row in rows], starts, answers, chat, write)
        elif not chat:
            _continue(writer, prompt, key, write)
        elif not prompt:
            _converse(writer, opening, key, write)
        else:
            _answer(writer, [*opening, {"role": "user", "content": prompt}], key, write)
    except (ValueError, OverflowError) as error:
        raise InputError(str(error)) from None


def _check_is_text(what: str, text: str) -> None:
    """Python keeps an argument's undecodable bytes as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not UTF-8 text, at character {error.start + 1}. Convert it to UTF-8."
        ) from None


def _continue(writer: Writer, prompt: str, key: jax.Array, write: Write) -> None:
    start = writer.encode(prompt)
    new = writer.stream(start, key)
    write(prompt * writer.continues_prompt)
    for piece in pieces(writer.tokenizer, start.tolist() * writer.continues_prompt, new):
        write(piece)
    write("\n")


def _answer(writer: Writer, messages: list[Row], key: jax.Array, write: Write) -> None:
    """Add the answer to the messages as it comes, so that an interrupted one is there too."""
    start = writer.encode(Chat(messages))
    new, counted = itertools.tee(writer.stream(start, key))
    messages.append(answer := {"role": "assistant", "content": ""})
    for piece in pieces(writer.tokenizer, [], new):
        answer["content"] += piece
        write(piece)
    write("\n")
    if len(list(counted)) == (limit := writer.limit(start)):
        logger.warning("The answer was cut at %s tokens. For more, raise --tokens.", limit)


def _converse(writer: Writer, messages: list[Row], key: jax.Array, write: Write) -> None:
    for turn, line in enumerate(filter(str.strip, _typed_lines())):
        _check_is_text("The message", line)
        messages.append({"role": "user", "content": line})
        try:
            # So the first answer is the one that --prompt gives.
            _answer(writer, messages, jax.random.fold_in(key, turn) if turn else key, write)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            write("\n")
            if messages[-1]["role"] == "user":  # Templates need the roles to alternate.
                messages.pop()


def _typed_lines() -> Iterator[str]:
    is_at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if sys.stdin.isatty():
        logger.info("Type a message. Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
        with contextlib.suppress(ImportError):  # It lets `input` edit a line. Windows lacks it.
            importlib.import_module("readline")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " * is_at_terminal).removesuffix("\r")
    if is_at_terminal:
        print()


def _read_rows(path: Path) -> list[tuple[int, Row]]:
    """Return each row with its line."""
    if path.suffix.lower() == ".txt":
        with parse_errors(path, "a text"), path.open("rb") as file:
            text = path.read_text(checked_encoding(file, path, None, "Save it as UTF-8."))
        rows = {at: {"prompt": x} for at, x in enumerate(text.split("\n"), 1) if x.strip()}
    else:
        rows, notes = read_records(path, {}, CHAT_COLUMNS)
        for note in notes:
            logger.info("%s", note)
    if not rows:
        raise InputError(f"{path} holds no prompts.")
    return list(rows.items())


def _encoded(writer: Writer, where: str, row: Row, chat: bool, system: str | None) -> Tokens:
    try:
        given = prompt_of(row | {"system": row.get("system") or system})
        if given.messages[-1]["role"] == "assistant" and len(given.messages) > 1:
            given.messages.pop()  # The row is one to train on, and that is its own answer.
        if not chat and [x["role"] for x in given.messages] != ["user"]:
            raise InputError("it is a conversation, which needs --chat")
        start = writer.encode(given if chat else given.messages[0]["content"])
        writer.limit(start)
    except InputError as error:
        raise InputError(f"{where}: {str(error).rstrip('.')}.") from None
    return start


def _in_batches(
    writer: Writer, starts: list[Tokens], size: int, key: jax.Array
) -> Iterator[list[int]]:
    """Yield the new tokens in the prompts' order. The last batch is filled up, to compile once."""
    size = min(size, len(starts))
    for first in range(0, len(starts), window := size * _BATCHES_SORTED):
        places = range(first, min(first + window, len(starts)))
        order, done = sorted(places, key=lambda at: len(starts[at])), dict[int, list[int]]()
        for at in range(0, len(order), size):
            batch = order[at : at + size]
            prompts = [starts[x] for x in batch + batch[-1:] * (size - len(batch))]
            answers = writer.batch(prompts, jax.random.fold_in(key, first + at))
            done |= zip(batch, answers, strict=False)
        yield from map(done.__getitem__, places)


def _write_rows(
    writer: Writer,
    rows: list[Row],
    starts: list[Tokens],
    answers: Iterator[list[int]],
    chat: bool,
    write: Write,
) -> None:
    for row, start, new in zip(rows, starts, answers, strict=True):
        before = start.tolist() if writer.continues_prompt and not chat else []
        answer = {
            "generated_text": "".join(pieces(writer.tokenizer, before, new)),
            "finish_reason": "length" if len(new) == writer.limit(start) else "stop",
        }
        write(json.dumps(row | answer, ensure_ascii=False, default=str) + "\n")
