"""Finding the assistant's tokens in what a chat template renders.

Each turn is scored in the context in which the model would write it: after the template's prompt
for the messages before it. So no template needs a generation tag. Turns share a sequence as long
as the template leaves the earlier ones as they were. One that rewrites them, as Qwen3's drops
their reasoning, begins a new sequence.
"""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnjax._utils.packing import IGNORED_LABEL
from burnjax.core import InputError
from burnjax.data.chat.messages import Chat, Message, chat_of, prompt_of
from burnjax.data.text.tokenizers import PretrainedTokenizer, Tokenizer

Scored = dict[str, NDArray[np.int32]]  # `input_ids` and `labels`.

_PROBE = "7f3a9c51e8"  # Stands for a message's text, to see what the template does with that.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}


def tokenize_chat(tokenizer: Tokenizer, row: Mapping[str, Any]) -> list[Scored]:
    """Return a conversation's `input_ids`, with `labels` on the assistant's turns and end tokens.

    The list has one dict, or more if the template renders a turn otherwise once another follows.

    Args:
        tokenizer: From `load_tokenizer`.
        row: As in a file for `data.kind = "chat"`, such as `{"messages": [...], "tools": [...]}`.
    """
    try:
        return _template_of(tokenizer).scored(chat_of(row))
    except InputError as error:
        raise InputError(f"Cannot tokenize the conversation: {error}.") from None


def tokenize_prompt(tokenizer: Tokenizer, row: Mapping[str, Any]) -> NDArray[np.int32]:
    """Return the tokens after which the assistant answers a row's `prompt`, a text or messages."""
    try:
        return _template_of(tokenizer).prompt(prompt_of(row))
    except InputError as error:
        raise InputError(f"Cannot tokenize the prompt: {error}.") from None


@functools.lru_cache(maxsize=1)
def _template_of(tokenizer: Tokenizer) -> "ChatTemplate":
    return ChatTemplate(tokenizer, datetime.date.today())


class _Ending(NamedTuple):
    excess: str  # What follows the last turn's end token.
    missing: str  # The end token, if the template has none.
    token: int


class ChatTemplate:
    """A tokenizer's template, on a fixed `date`. Without one, a completion follows its prompt."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date) -> None:
        if not isinstance(tokenizer, PretrainedTokenizer):
            raise InputError("conversations need the tokenizer of a pretrained model")
        self._tokenizer = tokenizer
        self.is_plain = not (tokenizer.options or {}).get("chat_template")
        if not self.is_plain:
            self._library = tokenizer.to_transformers()
            self._library.chat_template = _on_date(self._library.chat_template, date)
        self._seen_roles = {"assistant"}

    @property
    def end_token(self) -> int:
        return self._ending.token

    def prompt(self, chat: Chat) -> NDArray[np.int32]:
        """Return the tokens after which the assistant answers."""
        if (role := chat.messages[-1]["role"]) == "assistant":
            raise InputError(f"the prompt ends with a turn of the {role}, but expected a question")
        if self.is_plain:
            return self._tokenizer.encode(_only_texts(chat.messages, "user")[0])
        self._check_rendered(chat)
        return self._tokenizer._encode_plain(self._render(chat.messages, chat, prompts=True))

    def scored(self, chat: Chat) -> list[Scored]:
        turns = [
            at
            for at, message in enumerate(chat.messages)
            if message["role"] == "assistant" and at >= max(chat.start, 1)
            if message.get("weight", 1) != 0 and _said(message)
        ]
        if not turns:
            raise InputError("it has nothing to score: no turn in which the assistant answers")
        if self.is_plain:
            prompt, answer = _only_texts(chat.messages, "user", "assistant")
            text = prompt + answer.removesuffix(self._ending.missing) + self._ending.missing
            return [self._tokens(text, [(len(prompt), len(text))])]
        self._check_rendered(chat)
        sequences: list[tuple[str, list[tuple[int, int]]]] = []
        for at in turns:
            text, start = self._through_turn(chat, at)
            goes_on = sequences and text[:start].startswith(sequences[-1][0])
            spans = sequences.pop()[1] if goes_on else []
            sequences.append((text, [*spans, (start, len(text))]))
        return [self._tokens(*each) for each in sequences]

    def _through_turn(self, chat: Chat, at: int) -> tuple[str, int]:
        """Return the text down to a turn's end token, and where the assistant's part starts."""
        before, message = chat.messages[:at], chat.messages[at]
        prompt = self._render(before, chat, prompts=True)
        text = self._render([*before, message], chat)
        if (start := _shared(prompt, text)) < len(prompt):
            header = self._render([*before, _ANSWER], chat).rpartition(_PROBE)[0]
            if start < _shared(prompt, self._render(before, chat)):
                # It renders the context otherwise, as Mistral's moves the system message.
                text, start = prompt + text[_shared(header, text) :], len(prompt)
            elif text.startswith(header):
                start = len(header)
        text = text.removesuffix(self._ending.excess).rstrip()
        if said := next((x for x in _said(message) if x not in text[start:]), None):
            raise InputError(
                f"the chat template leaves out {said!r:.40} of message {at + 1}, so that would not "
                "be learned. Set data.chat_template to one that renders it"
            )
        if self._ending.missing and at + 1 < len(chat.messages):
            later = self._render(chat.messages[: at + 2], chat).removeprefix(text)
            return text + (self._special_start(later) or self._ending.missing), start
        return text + self._ending.missing, start

    @functools.cached_property
    def _ending(self) -> _Ending:
        """The end of a turn is what follows the answer, whether or not another turn does."""
        tokenizer, last, inner = self._tokenizer, "", ""
        if not self.is_plain:
            talk = [_QUESTION, _ANSWER, _QUESTION]
            last, inner = (self._render(x, Chat(x)).rpartition(_PROBE)[2] for x in (talk[:2], talk))
        if not last.strip():  # As in GLM's, where the next role's token ends a turn.
            eos = "" if tokenizer.eos_token is None else tokenizer.decode([tokenizer.eos_token])
            if not (missing := self._special_start(inner) or eos):
                raise InputError("the tokenizer has no eos_token with which to end an answer")
            return _Ending(last, missing, int(tokenizer._encode_plain(missing)[-1]))
        own, other = tokenizer._encoding(last), tokenizer._encoding(inner)
        count = _shared(own.ids, other.ids)
        end = own.offsets[count - 1][1] if count else 0
        if not last[:end].strip():
            end = len(last)
        if tokenizer.eos_token in own.ids:
            end = min(end, own.offsets[own.ids.index(tokenizer.eos_token)][1])
        closing = last[:end].rstrip()
        return _Ending(last[len(closing) :], "", int(tokenizer._encode_plain(closing)[-1]))

    def _special_start(self, text: str) -> str:
        added = self._tokenizer._tokenizer.get_added_tokens_decoder().values()
        names = (x.content for x in added if x.special and text.startswith(x.content))
        return max(names, key=len, default="")

    def _check_rendered(self, chat: Chat) -> None:
        """A template passes over what it does not know, and the model would never see that."""
        for at, message in enumerate(chat.messages):
            if (role := message["role"]) not in self._seen_roles:
                marked = [*chat.messages[:at], message | {"content": _PROBE}]
                marked += [_QUESTION] * (role in ("system", "developer"))
                if _PROBE not in self._render(marked, chat, prompts=True):
                    raise InputError(
                        f"the chat template leaves out messages with the role {role!r}. Set "
                        "data.chat_template to one that renders them"
                    )
                self._seen_roles.add(role)
        if "tools" in chat.options and "tools" not in self._seen_roles:
            if self._render([_QUESTION], chat) == self._render([_QUESTION], Chat([])):
                raise InputError(
                    "it has tools, which the chat template leaves out. Set data.chat_template to "
                    "one that renders them"
                )
            self._seen_roles.add("tools")

    def _render(self, messages: Sequence[Message], chat: Chat, prompts: bool = False) -> str:
        fixed = {"tokenize": False, "add_generation_prompt": prompts}
        try:
            return str(self._library.apply_chat_template(messages, **{**chat.options, **fixed}))
        except Exception as error:  # A template is a program, which may raise anything.
            reason = f"{type(error).__name__}: {error}".rstrip(".")
            raise InputError(f"the chat template failed on it ({reason})") from None

    def _tokens(self, text: str, spans: list[tuple[int, int]]) -> Scored:
        encoding = self._tokenizer._encoding(text)
        tokens = np.array(encoding.ids, np.int32)
        starts, ends = np.array(encoding.offsets).T
        labels = np.full_like(tokens, IGNORED_LABEL)
        for start, end in spans:
            is_scored = (ends > start) & (starts < end)
            labels[is_scored] = tokens[is_scored]
        if self.is_plain:  # A template writes its own first token, such as `<s>`.
            marks = self._tokenizer._tokenizer.post_process(encoding)
            first = np.array(marks.ids[: marks.sequence_ids.index(0)], np.int32)
            tokens = np.concatenate([first, tokens])
            labels = np.concatenate([np.full_like(first, IGNORED_LABEL), labels])
        labels[0] = IGNORED_LABEL
        return {"input_ids": tokens, "labels": labels}


def marked(example: Mapping[str, Any], tokenizer: Tokenizer) -> str:
    """Return an example's text, with each run of scored tokens in brackets."""
    tokens = example["input_ids"]
    is_scored = example.get("labels", np.full_like(tokens, IGNORED_LABEL)) != IGNORED_LABEL
    edges = np.flatnonzero(np.diff(is_scored, prepend=False))
    runs = (_shortened(tokenizer.decode(run)) for run in np.split(tokens, edges))
    return "".join(f"⟦{text}⟧" if at % 2 else text for at, text in enumerate(runs))


def _on_date(template: Any, date: datetime.date) -> Any:
    """Llama's asks for today's date, so a run that resumed tomorrow would have other tokens."""
    if isinstance(template, dict):
        return {name: _on_date(each, date) for name, each in template.items()}
    return _TODAY.sub(lambda call: json.dumps(date.strftime(call[2])), template)


def _shortened(text: str) -> str:
    return text if len(text) <= 500 else f"{text[:240]} ... {text[-240:]}"


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of their common prefix."""
    if other[: len(one)] == one:
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), len(other))


def _said(message: Message) -> list[str]:
    """Return pieces of a message that any faithful rendering has. Reasoning may be moved."""
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    return [*message["content"].replace("</think>", " ").split()[-1:], *names]


def _only_texts(messages: Sequence[Message], *roles: str) -> list[str]:
    if tuple(message["role"] for message in messages) != roles:
        raise InputError(
            "it is a conversation, but the model has no chat template. Choose an instruction-tuned "
            "model, or set data.chat_template to a Jinja file"
        )
    return [message["content"] for message in messages]
