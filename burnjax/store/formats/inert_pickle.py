"""Reading a pickle as data: nothing that it names is imported or called.

`pickle.Unpickler` is not safe for this even with a `find_class` of our own. It hashes whatever a
file uses as a key, and a deeply nested tuple then overflows the C stack.
"""

import dataclasses
import pickletools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

_MAX_STEPS = 4_000_000  # A tensor takes about 30, and none allocates much over 100 bytes.
_MAX_KEY_LENGTH, _MAX_KEY_PARTS = 2**16, 32
_MAX_NAME_LENGTH = 200

PERSISTENT_ID = "persistent id"

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}


class Placeholder(dict[Any, Any]):
    """Stands for a class or function, or for what calling it would give.

    It is a dict of the items that the pickle puts into the object, as into a `defaultdict`.
    """

    __slots__ = ("arguments", "name", "state")

    def __init__(self, name: str, arguments: Sequence[Any] = ()) -> None:
        self.name, self.arguments = name[:_MAX_NAME_LENGTH], arguments
        self.state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclasses.dataclass(frozen=True, slots=True)
class _Key:
    """A key that is not a string. It is hashed as text, since numbers can be made to collide."""

    text: str

    def __str__(self) -> str:
        return self.text


def load(file: BinaryIO) -> Any:
    """Read one pickle, and leave `file` after it."""
    machine = _Machine()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of odd escapes.
        for opcode, argument, position in _instructions(file):
            try:
                machine.step(opcode.name, argument)
            except (IndexError, KeyError):
                raise ValueError(
                    f"{opcode.name} at byte {position:,} of its pickle lacks an operand"
                ) from None
    return machine.result


def _instructions(file: BinaryIO) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    try:
        yield from pickletools.genops(file)
    except ValueError as error:
        reason = f"its pickle is malformed before byte {file.tell():,} ({error!s:.80})"
        raise ValueError(reason) from None


class _Machine:
    def __init__(self) -> None:
        self.result: Any = None
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._steps = 0

    def step(self, name: str, argument: Any) -> None:
        self._count_step()
        stack = self._stack
        match name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                if not 0 <= index <= self._steps:
                    raise ValueError(f"its pickle has the instruction {name} {index!s:.20}")
                self._memo[index] = stack[-1]
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if name == "APPEND" else self._pop_to_mark()
                _extend(self._stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                self._update(self._stack[-1], items)
            case "BUILD":
                state = stack.pop()
                _expect(stack[-1], Placeholder, "an object").state = state
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "STOP":
                self.result = stack.pop()
            case "PROTO" | "FRAME":
                pass
            case _:
                value = argument if name in _LITERALS else self._make(name, argument)
                self._stack.append(value)

    def _make(self, name: str, argument: Any) -> Any:
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "NEWTRUE" | "NEWFALSE":
                return name == "NEWTRUE"
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(name[-1])))
            case "TUPLE" | "FROZENSET":
                return tuple(self._pop_to_mark())
            case "LIST":
                return self._pop_to_mark()
            case "DICT":
                return self._update({}, self._pop_to_mark())
            case "EMPTY_TUPLE":
                return ()
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "GLOBAL":
                return Placeholder(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                parts = (_expect(x, str, "a name")[:_MAX_NAME_LENGTH] for x in self._pop(2))
                return Placeholder(".".join(parts))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return self._call(*self._pop(3 if name == "NEWOBJ_EX" else 2)[:2])
            case "BINPERSID":
                return Placeholder(PERSISTENT_ID, self._pop(1))
            case "LONG4" | "BYTEARRAY8":  # Huge integers and bytearrays, which no tensor needs.
                return Placeholder(type(argument).__name__)
        raise ValueError(f"its pickle has the instruction {name}, which torch.save does not write")

    def _call(self, function: Any, arguments: Any) -> Placeholder:
        name = _expect(function, Placeholder, "a class or function").name
        made = Placeholder(name, _expect(arguments, tuple, "a tuple of arguments"))
        if name == "collections.OrderedDict" and arguments:  # Python 2 passes the items.
            made.arguments = ()
            for pair in _expect(arguments[0], list | tuple, "a list of items"):
                self._update(made, _expect(pair, list | tuple, "a key and its value")[:2])
        return made

    def _update(self, target: Any, items: Sequence[Any]) -> Any:
        _expect(target, dict, "a dict")
        self._count_step()
        if len(items) % 2:
            raise ValueError("its pickle has a key without a value")
        for key, value in zip(items[::2], items[1::2], strict=True):
            is_name = isinstance(key, str) and len(key) <= _MAX_KEY_LENGTH
            target[key if is_name else self._key(key)] = value
        return target

    def _key(self, key: Any) -> _Key:
        parts, has_objects = [key], False
        for part in parts:
            if isinstance(part, tuple | list):
                parts += part[:_MAX_KEY_PARTS]
            is_long = isinstance(part, str | bytes) and len(part) > _MAX_KEY_LENGTH
            if len(parts) > _MAX_KEY_PARTS or is_long or type(part) is dict:
                raise ValueError("its pickle has a dict key that is too large or nested too deeply")
            has_objects |= isinstance(part, Placeholder)
        text = str(key)
        self._count_step(len(parts) + len(text) // 32)
        # Two objects of one class read alike, but are different keys.
        return _Key(f"{text}#{self._steps}" if has_objects else text)

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _count_step(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError(f"its pickle takes over {_MAX_STEPS:,} steps to read")


def _extend(target: Any, items: list[Any]) -> None:
    if isinstance(target, Placeholder):  # Such as a deque.
        target.update(enumerate(items, len(target)))
    else:
        _expect(target, list, "a list").extend(items)


def _expect(value: Any, kind: Any, what: str) -> Any:
    if not isinstance(value, kind):
        found = value if isinstance(value, Placeholder) else f"a {type(value).__name__}"
        raise ValueError(f"its pickle has {found} in place of {what}")
    return value
