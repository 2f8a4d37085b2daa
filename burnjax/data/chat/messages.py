"""From a row in any of the usual layouts to the messages that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from burnjax.core import InputError

Message = dict[str, Any]
Row = Mapping[str, Any]

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "input")
_COMPLETIONS = ("completion", "output", "response", "answer")
COLUMNS = (*_TURNS, *_PROMPTS, *_COMPLETIONS, "chosen", "rejected", "context", "system")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}


class Chat(NamedTuple):
    """Only the assistant's messages from `start` on are scored."""

    messages: list[Message]
    start: int = 0
    options: Mapping[str, Any] = {}  # For the template: `tools`, `enable_thinking` and the like.


def chat_of(row: Row) -> Chat:
    """Read `messages` or ShareGPT's `conversations`, or else a prompt and its completion."""
    if name := _first_of(row, _TURNS):
        return Chat(_with_system(row, messages_of(row[name], name)), 0, _options(row))
    if not (_first_of(row, _PROMPTS) and (name := _first_of(row, _COMPLETIONS))):
        raise InputError(f"{_keys(row)}, but expected messages, or a prompt and a completion")
    if name != "completion" and _first_of(row, ["instruction"]):
        row = {**row, "prompt": None}  # Beside Alpaca's fields, that is all of them in one text.
    return _continued(prompt_of(row), _turns(row[name], name, "assistant"))


def prompt_of(row: Row) -> Chat:
    """Read a text or messages. An `input` or a `context` follows its instruction or question."""
    if not (name := _first_of(row, (*_PROMPTS, *_TURNS))):
        raise InputError(f"{_keys(row)}, but expected a prompt")
    prompt = row[name]
    if name in ("instruction", "question"):
        parts = (_text(row.get(x), x) for x in (name, "input", "context"))
        prompt = "\n\n".join(part for part in parts if part.strip())
    history = _structured(row.get("history"), "history") or []
    if not isinstance(history, list) or any(type(x) is not list or len(x) != 2 for x in history):
        raise InputError(f"history is {history!r:.60}, but expected pairs of texts")
    earlier = [
        {"role": role, "content": _text(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    messages = _with_system(row, earlier + _turns(prompt, name, "user"))
    return Chat(messages, len(messages), _options(row))


def pair_of(row: Row) -> tuple[Chat, Chat]:
    """Read the chosen and the rejected answer. Whole conversations bring their own prompt."""
    if not (_first_of(row, ["chosen"]) and _first_of(row, ["rejected"])):
        raise InputError(f"{_keys(row)}, but expected chosen and rejected")
    chosen, rejected = (_turns(row[name], name, "assistant") for name in ("chosen", "rejected"))
    if chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return _continued(prompt_of(row), chosen), _continued(prompt_of(row), rejected)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise InputError(
            f"chosen and rejected differ at message {shared + 1}, but expected the same prompt "
            "before two answers of the assistant"
        )
    messages = _with_system(row, chosen[:shared])
    prompt = Chat(messages, len(messages), _options(row))
    return _continued(prompt, chosen[shared:]), _continued(prompt, rejected[shared:])


def messages_of(given: Any, name: str) -> list[Message]:
    turns = _structured(given, name)
    if not isinstance(turns, list) or not turns:
        raise InputError(f"{name} is {given!r:.60}, but expected a list of messages")
    return [_message(turn, f"message {at} of {name}") for at, turn in enumerate(turns, 1)]


def _continued(prompt: Chat, answer: list[Message]) -> Chat:
    return prompt._replace(messages=prompt.messages + answer)


def _keys(row: Row) -> str:
    filled = [name for name in row if _first_of(row, [name])]
    return f"it has {', '.join(map(repr, filled[:8])) or 'only blanks'}"


def _first_of(row: Row, names: Sequence[str]) -> str | None:
    return next((name for name in names if row.get(name) not in (None, "")), None)


def _turns(given: Any, name: str, role: str) -> list[Message]:
    """A cell of a CSV file may spell messages in JSON. Any other JSON is a text like all others."""
    if isinstance(given, str) and given.startswith("[") and '"role"' in given[:200]:
        try:
            turns = json.loads(given)
        except (ValueError, RecursionError):
            turns = None
        if turns and all(isinstance(x, dict) and {"role", "content"} <= x.keys() for x in turns):
            given = turns
    if isinstance(given, list | dict):
        return messages_of(given if isinstance(given, list) else [given], name)
    return [{"role": role, "content": _text(given, name)}]


def _with_system(row: Row, messages: list[Message]) -> list[Message]:
    name = _first_of(row, ("system", "system_prompt"))
    if name is None or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": _text(row[name], name)}, *messages]


def _options(row: Row) -> dict[str, Any]:
    tools, options = (_structured(row.get(x), x) for x in ("tools", "chat_template_kwargs"))
    if tools and not (isinstance(tools, list) and all(isinstance(x, dict) for x in tools)):
        raise InputError(f"tools is {tools!r:.60}, but expected a list of JSON schemas")
    if options and not isinstance(options, dict):
        raise InputError(f"chat_template_kwargs is {options!r:.60}, but expected an object")
    return (options or {}) | ({"tools": tools} if tools else {})


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict) or not turn.keys() & {"role", "from"}:
        raise InputError(f"{where} is {turn!r:.60}, but expected a role and content")
    message = {key: x for key, x in turn.items() if x is not None}
    given = str(message.pop("role" if "role" in message else "from", None))
    if (role := _ROLES.get(given.strip().lower())) is None:
        raise InputError(
            f"{where} has the role {given!r:.40}, but expected system, user, assistant or tool"
        )
    if not (turn.keys() & {"content", "value", "tool_calls", "function_call"}):
        raise InputError(f"{where} has {', '.join(map(repr, turn))}, but expected content")
    content = message.pop("content" if "content" in message else "value", "")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if given == "function_call":  # ShareGPT spells the call in the text.
        calls, content = content, ""
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if calls := _structured(calls, f"the tool call in {where}"):
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    if not (text := _text(content, where)).strip() and role == "user":
        raise InputError(f"{where} is the user's and is blank, but expected text")
    return message | {"role": role, "content": text}


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """Templates take the arguments as an object. They would quote OpenAI's string once more."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where} has the tool call {call!r:.60}, but expected a function's name")
    arguments = _structured(function.get("arguments"), f"a call's arguments in {where}") or {}
    outer = call if "function" in call else {}
    return outer | {"type": "function", "function": function | {"arguments": arguments}}


def _structured(given: Any, name: str) -> Any:
    if not isinstance(given, str):
        return given
    try:
        return json.loads(given) if given.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is {given!r:.60}, but expected JSON ({error})") from None


def _text(given: Any, name: str) -> str:
    if isinstance(given, list) and all(isinstance(x, dict) and "text" in x for x in given):
        given = "".join(_text(part["text"], name) for part in given)
    if isinstance(given, int | float):
        return json.dumps(given)
    if not isinstance(given, str | None):
        raise InputError(f"{name} holds {given!r:.60}, but expected text")
    return given or ""
