"""What `help` and `inspect.signature` show of a config class, read from Google-style docstrings."""

import re
import textwrap
from inspect import Parameter, Signature, cleandoc

from pydantic import BaseModel
from pydantic.fields import FieldInfo

# A heading such as `Args:`, and the indented lines below it.
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:\n* +\S.*\n?)+)", re.M)
# From a prompt to the next blank line.
EXAMPLE = re.compile(r"^>>> .*\n?(?:.+\n?)*", re.M)

_ENTRY = re.compile(r"^(\*{0,2}[\w.]+)(?: \(.*?\))?:(.*(?:\n+ .*)*)", re.M)
_FIELD_SECTIONS = ("Args", "Attributes")


class _Factory:
    def __repr__(self) -> str:
        return "<factory>"


def written_docstring(cls: type) -> str:
    """Return the docstring in the class's own body, and none that is inherited or generated."""
    text = cleandoc(vars(cls).get("__doc__") or "")
    # A dataclass or a named tuple without a docstring gets its signature as one.
    return "" if text.partition("(")[0] == cls.__name__ else text


def section_entries(body: str) -> dict[str, str]:
    """Parse the `name: description` lines of a section's body."""
    found = _ENTRY.findall(cleandoc(f"\n{body}"))
    return {name: " ".join(description.split()) for name, description in found}


def prose(cls: type) -> str:
    """Return a class's own docstring without its sections and examples."""
    text = EXAMPLE.sub("", SECTION.sub("", written_docstring(cls)))
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def signature(cls: type[BaseModel]) -> Signature:
    """Required fields come first and may be positional. The others are keyword-only.

    It has no annotations, since those of a field such as `initializer` would fill the screen.
    """
    parameters = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD)
        if field.is_required()
        else Parameter(name, Parameter.KEYWORD_ONLY, default=_default(field))
        for name, field in cls.model_fields.items()
    ]
    return Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def _default(field: FieldInfo) -> object:
    return field.default if field.default_factory is None else _Factory()


def short_repr(value: object) -> str:
    """Like `repr`, but a config leaves out the fields that have their default."""
    if not isinstance(value, BaseModel):
        return repr(value)
    fields = type(value).model_fields
    given = (f"{name}={short_repr(x)}" for name, x in value if x != fields[name].default)
    return f"{type(value).__name__}({', '.join(given)})"


def describe_fields(cls: type[BaseModel]) -> None:
    """Describe each field by the class's docstring, or else its `Field`, or else a base class."""
    own, bases = _documented(cls), [x for x in cls.__mro__[1:] if issubclass(x, BaseModel)]
    inherited: dict[str, str] = {}
    for base in reversed(bases[:-1]):  # The last is BaseModel.
        described = {name: x.description for name, x in base.model_fields.items() if x.description}
        inherited |= _documented(base) | described
    for name, field in cls.model_fields.items():
        field.description = own.get(name) or field.description or inherited.get(name)


def _documented(cls: type) -> dict[str, str]:
    sections = SECTION.findall(written_docstring(cls))
    bodies = [body for title, body in sections if title in _FIELD_SECTIONS]
    return {name: text for body in bodies for name, text in section_entries(body).items()}


def docstring(cls: type[BaseModel]) -> str | None:
    """Return the class's docstring, with every field's default and meaning before the examples."""
    entries = []
    for name, parameter in signature(cls).parameters.items():
        is_required = parameter.default is Parameter.empty
        default = "required" if is_required else f"default {short_repr(parameter.default)}"
        meaning = cls.model_fields[name].description
        entries.append(f"{name} ({default})" + (f": {meaning}" if meaning else ""))
    entries += [
        f"{name}: {x}" for name, x in _documented(cls).items() if name not in cls.model_fields
    ]
    lines = [
        textwrap.fill(x, 92, initial_indent=" " * 4, subsequent_indent=" " * 8) for x in entries
    ]

    text = SECTION.sub(lambda x: "" if x[1] in _FIELD_SECTIONS else x[0], written_docstring(cls))
    at = example.start() if (example := EXAMPLE.search(text)) else len(text)
    parts = text[:at], "\n".join(["Attributes:", *lines]) if lines else "", text[at:]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(parts)).strip() or None
