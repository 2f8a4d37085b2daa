"""Reading docstrings in Google style."""

import inspect
import re

# A heading such as `Args:`, and the indented lines below it.
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:\n* +\S.*\n?)+)", re.M)
# From a prompt to the next blank line.
EXAMPLE = re.compile(r"^>>> .*\n?(?:.+\n?)*", re.M)

_ENTRY = re.compile(r"^(\*{0,2}[\w.]+)(?: \(.*?\))?:(.*(?:\n+ .*)*)", re.M)


def written_docstring(cls: type) -> str:
    """Return the docstring in the class's own body, and none that is inherited or generated."""
    text = inspect.cleandoc(vars(cls).get("__doc__") or "")
    # A dataclass or a named tuple without a docstring gets its signature as one.
    return "" if text.partition("(")[0] == cls.__name__ else text


def section_entries(body: str) -> dict[str, str]:
    """Parse the `name: description` lines of a section's body."""
    found = _ENTRY.findall(inspect.cleandoc(f"\n{body}"))
    return {name: " ".join(description.split()) for name, description in found}


def prose(cls: type) -> str:
    """Return a class's own docstring without its sections and examples."""
    text = EXAMPLE.sub("", SECTION.sub("", written_docstring(cls)))
    return re.sub(r"\n{3,}", "\n\n", text).strip()
