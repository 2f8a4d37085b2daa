"""Writes the API reference in `docs/api` from docstrings: `python -m docs.tools.api_reference`."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import burnjax as bj
from burnjax.core.config_help import (
    EXAMPLE,
    SECTION,
    section_entries,
    short_repr,
    written_docstring,
)
from burnjax.nn.config import LayerConfig

FOLDER = Path(__file__).parents[1] / "api"

# The second line keeps ruff from reformatting the pages' code blocks.
_NOTICE = """<!-- From `python -m docs.tools.api_reference`. Edit the docstrings instead. -->
<!-- fmt: off -->"""
_INTRODUCTION = """Every public name, from its docstring. `help(...)` shows the same in Python.

Layers, losses and models also have the methods of [`Module`](burnjax.md#module), and calling one
runs its `forward`. Configs have those of [`Config`](burnjax.md#config).

The examples assume `import burnjax as bj`, each package by its own name, as in
`from burnjax import nn`, `jax`, `jax.numpy as jnp`, `numpy as np`, `optax`, and
`key = jax.random.key(0)`."""


@functools.cache
def packages() -> list[ModuleType]:
    """burnjax, and its direct subpackages whose names are public."""
    names = [x.name for x in pkgutil.iter_modules(bj.__path__) if x.ispkg]
    found = (importlib.import_module(f"burnjax.{name}") for name in sorted(names))
    return [bj, *(package for package in found if hasattr(package, "__all__"))]


@functools.cache
def exports(package: ModuleType) -> dict[str, Any]:
    """The package's `__all__`, without subpackages and without what `burnjax` itself exports."""
    found = {name: getattr(package, name) for name in sorted(package.__all__, key=str.lower)}
    above = {} if package is bj else exports(bj)
    return {
        name: value
        for name, value in found.items()
        if not inspect.ismodule(value) and not (name in above and above[name] is value)
    }


def _is_public(cls: type) -> bool:
    return any(cls is value for package in packages() for value in exports(package).values())


def members(cls: type) -> dict[str, Any]:
    """The public methods and properties of a class, without those that a public base lists."""
    listed = {owner for base in cls.__mro__[1:] if _is_public(base) for owner in base.__mro__}
    owners = [x for x in cls.__mro__ if x not in listed and x.__module__.startswith("burnjax")]
    found = {name: inspect.getattr_static(cls, name) for x in owners[::-1] for name in vars(x)}
    functions = {name: _function(x) for name, x in found.items() if name[0] != "_"}
    return {
        name: found[name]
        for name, function in functions.items()
        # This leaves out what a library adds to a class, and a function that is a field's default.
        if inspect.isfunction(function)
        and function.__module__.startswith("burnjax")
        and "." in function.__qualname__
    }


def _function(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    return inspect.unwrap(member.fget if isinstance(member, property) else member)


def member_docstring(cls: type, name: str) -> str:
    """An override without a docstring has that of the method which it overrides."""
    versions = (_function(vars(owner)[name]) for owner in cls.__mro__ if name in vars(owner))
    return next((inspect.cleandoc(x.__doc__) for x in versions if x.__doc__), "")


def docstring(value: Any) -> str:
    if inspect.isclass(value):
        return written_docstring(value)
    # A constant has only the docstring of its built-in type.
    is_ours = getattr(value, "__module__", "").startswith("burnjax")
    return inspect.cleandoc(value.__doc__ or "") if is_ours else ""


def pages() -> dict[str, str]:
    """The text of each file of the reference, by its name."""
    shown = [package for package in packages() if exports(package)]
    rows = [[f"[`{x.__name__}`]({_file(x)})", _summary(x)] for x in shown]
    index = ["# API reference", _NOTICE, _INTRODUCTION, _table(["Package", "Holds"], rows)]
    parts = {"README.md": index} | {_file(package): list(_page(package)) for package in shown}
    return {name: "\n\n".join(filter(None, each)) + "\n" for name, each in parts.items()}


def _summary(module: ModuleType) -> str:
    """The first sentence of a module's docstring."""
    return " ".join(re.split(r"\.(?:\s|$)|:\s", module.__doc__ or "")[0].split())


def _file(package: ModuleType) -> str:
    return f"{package.__name__.rpartition('.')[2]}.md"


@functools.cache
def _sections(package: ModuleType) -> dict[str, list[str]]:
    """The names that each of the package's files defines, under the file's summary."""
    bare = {
        k: inspect.unwrap(x) if inspect.isfunction(x) else x for k, x in exports(package).items()
    }
    homes = {name: getattr(x, "__module__", "") for name, x in bare.items()}
    sections: dict[str, list[str]] = {}
    for name in sorted(homes, key=lambda name: (not homes[name], homes[name])):
        is_ours = homes[name].startswith("burnjax")
        title = _summary(sys.modules[homes[name]]) if is_ours else "Constants"
        sections.setdefault(title, []).append(name)
    return sections


@functools.cache
def _anchors(package: ModuleType) -> dict[str, str]:
    """As GitHub makes them: it numbers a heading that differs from an earlier one only in case."""
    seen, anchors = [package.__name__.replace(".", "")], {}
    for title, names in _sections(package).items():
        seen.append(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-"))
        for name in names:
            repeats = seen.count(name.lower())
            anchors[name] = name.lower() + (f"-{repeats}" if repeats else "")
            seen.append(name.lower())
    return anchors


def _page(package: ModuleType) -> Iterator[str]:
    sections, anchors = _sections(package), _anchors(package)
    rows = [
        [title, ", ".join(f"[`{name}`](#{anchors[name]})" for name in names)]
        for title, names in sections.items()
    ]
    yield from (f"# {package.__name__}", _NOTICE)
    yield _linked(_markdown(inspect.cleandoc(package.__doc__ or "")), package)
    yield _table(["Topic", "Names"], rows)
    for title, names in sections.items():
        yield f"## {title}"
        for name in names:
            entry = "\n\n".join(filter(None, _entry(name, exports(package)[name])))
            yield from (f"### {name}", _linked(entry, package, but=name))


def _entry(name: str, value: Any) -> Iterator[str]:
    if not inspect.isclass(value):
        if callable(value) or not docstring(value):
            yield _code(_signature(name, value) if callable(value) else f"{name} = {value!r}")
        yield _markdown(docstring(value))
        return
    yield _code(_signature(name, value))
    yield _config(value) if issubclass(value, bj.Config) else _markdown(docstring(value))
    base = next(filter(_is_public, value.__mro__[1:]), object)
    if base not in (object, bj.Module, bj.Config):
        yield f"A subclass of `{base.__name__}`."
    for member, found in members(value).items():
        text = member_docstring(value, member)
        if text and text == member_docstring(base, member):
            continue  # The base's entry says it all.
        is_property = isinstance(found, property | functools.cached_property)
        yield f"#### {name}.{member}"
        if not is_property:
            line = _signature(member, _function(found), not isinstance(found, staticmethod))
            if issubclass(value, LayerConfig):
                line = re.sub(r"-> M$", f"-> {value._layer().__name__}", line)
            yield _code(line)
        yield "A property. " * is_property + _markdown(text)


def _config(cls: type[bj.Config]) -> str:
    """The docstring, with a table of all fields in place of the section that describes some."""
    rows = [
        [
            f"`{name}`",
            "required" if x.default is x.empty else f"`{short_repr(x.default)}`",
            # A description's links are written for the page of config keys, one folder up.
            re.sub(r"\]\((?=[\w-]+\.md)", "](../", cls.model_fields[name].description or ""),
        ]
        for name, x in inspect.signature(cls).parameters.items()
    ]
    table = _table(["Field", "Default", "Meaning"], rows) + "\n" if rows else ""
    text = SECTION.sub(lambda x: table if x[1] == "Attributes" else x[0], cls.__doc__ or "")
    return _markdown(text)


def _signature(name: str, value: Any, is_method: bool = False) -> str:
    """Annotations come from the source, so that an alias such as `ArrayLike` keeps its name."""
    function = value
    if inspect.isclass(value) and not issubclass(value, bj.Config):
        function, is_method = value.__new__ if issubclass(value, tuple) else value.__init__, True
        if not inspect.isfunction(function) or function.__module__ == "typing":
            return f"class {name}"
    types = _annotations(function)
    parameters = [
        x.replace(
            annotation=_Text(types[x.name]) if x.name in types else x.empty,
            default=x.empty if x.default is x.empty else _Text(_default(x.default)),
        )
        for x in list(inspect.signature(function).parameters.values())[is_method:]
        if not x.name.startswith("_")
    ]
    inner = str(inspect.Signature(parameters))[1:-1]
    result = f" -> {types['return']}" if "return" in types and not inspect.isclass(value) else ""
    if len(name + inner + result) > 86:
        inner = "".join(f"\n    {x}," for x in inner.split(", ")) + "\n"
    return f"{name}({inner}){result}".replace(_Text.COMMA, ", ")


class _Text(str):
    """Prints as it is in a signature, and hides its commas from those between the parameters."""

    COMMA = "\0"

    def __repr__(self) -> str:
        return self.replace(", ", self.COMMA)


def _default(value: Any) -> str:
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(value.__name__)
    return re.sub(r"<.* at 0x\w+>", "...", short_repr(value))


def _annotations(function: Any) -> dict[str, str]:
    function = inspect.unwrap(function)
    # A generated function, such as a dataclass's constructor, has no source.
    if not inspect.isfunction(function) or function.__code__.co_filename.startswith("<"):
        return {}
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    if not isinstance(node, ast.FunctionDef):
        return {}
    found = {x.arg: x.annotation for x in ast.walk(node.args) if isinstance(x, ast.arg)}
    return {
        name: x.value if isinstance(x, ast.Constant) and x.value else ast.unparse(x)
        for name, x in (found | {"return": node.returns}).items()
        if x
    }


def _markdown(text: str) -> str:
    def section(match: re.Match[str]) -> str:
        if match[1] in ("Returns", "Yields") or not (entries := section_entries(match[2])):
            return f"**{match[1]}:** {' '.join(match[2].split())}\n"
        return f"**{match[1]}:**\n\n" + "".join(f"- `{x}`: {y}\n" for x, y in entries.items())

    text = SECTION.sub(section, text)
    return EXAMPLE.sub(lambda x: _code(x[0].strip(), "pycon") + "\n", text).strip()


def _linked(text: str, package: ModuleType, but: str = "") -> str:
    """Link `ops.relu` and `Linear`, but no bare lower-case word, which may be an argument."""

    def link(match: re.Match[str]) -> str:
        prefix, name = match["prefix"], match["name"]
        homes = [package, bj] if name and name[0].isupper() and name != but else []
        if prefix:
            homes = [
                x for x in packages() if _file(x) == f"{prefix}.md" or (prefix, x) == ("bj", bj)
            ]
        for home in homes:
            if name in exports(home):
                return f"[{match[0]}]({_file(home) * (home is not package)}#{_anchors(home)[name]})"
        return match[0]

    # Code, and a name that is another library's, are matched only to be passed over.
    skipped = r"```.*?```|\n\n(?: {4}[^\n]*\n?)+|(?:PyTorch|Burn)'s\s`[^`]*`"
    pattern = skipped + r"|`(?:(?P<prefix>[a-z]+)\.)?(?P<name>\w+)`|`[^`]*`"
    return re.sub(pattern, link, text, flags=re.DOTALL)


def _code(text: str, language: str = "python") -> str:
    return f"```{language}\n{text}\n```"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(x.replace("|", r"\|") for x in row) + " |" for row in lines)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    written = pages()
    for path in FOLDER.glob("*.md"):
        path.unlink()
    for file, page in written.items():
        (FOLDER / file).write_text(page, "utf-8", newline="\n")
