"""The docstrings of everything public, and the reference that is generated from them."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import burnjax as bj
from docs.tools import api_reference
from docs.tools.api_reference import FOLDER, docstring, exports, member_docstring, members

PACKAGES = api_reference.packages()
each_package = pytest.mark.parametrize(
    "package", [x for x in PACKAGES if exports(x)], ids=lambda package: package.__name__
)


def docstrings(package):
    """By dotted name. A constant, which cannot have a docstring, is left out."""
    yield package.__name__, inspect.cleandoc(package.__doc__ or "")
    for name, value in exports(package).items():
        if callable(value) or docstring(value):
            yield f"{package.__name__}.{name}", docstring(value)
        for member in members(value) if inspect.isclass(value) else ():
            yield f"{package.__name__}.{name}.{member}", member_docstring(value, member)


def examples():
    """A docstring that several classes inherit is run once."""
    names = {text: name for package in PACKAGES for name, text in docstrings(package)}
    return [pytest.param(text, id=name) for text, name in names.items() if ">>>" in text]


def failures_of(text):
    names = {package.__name__.rpartition(".")[2]: package for package in PACKAGES[1:]}
    names |= {"bj": bj, "jax": jax, "jnp": jnp, "np": np, "optax": optax, "key": jax.random.key(0)}
    test = doctest.DocTestParser().get_doctest(text, names | {"__name__": "__main__"}, "", None, 0)
    report, flags = [], doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)[1]
    return "".join(report)


@pytest.mark.parametrize("text", examples())
def test_an_example_gives_what_it_shows(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if failures := failures_of(text):
        pytest.fail(failures, pytrace=False)


def test_a_wrong_example_is_noticed():
    assert "Got:\n    Relu()" in failures_of(">>> nn.Relu()\nGelu()")


@each_package
def test_everything_public_has_a_docstring(package):
    assert [name for name, text in docstrings(package) if not text] == []


@each_package
def test_a_forward_with_several_arguments_describes_them(package):
    """One of a single input may leave its shapes to the class's docstring."""
    lacking = [
        name
        for name, cls in exports(package).items()
        if inspect.isclass(cls)
        and bj.Module in cls.__mro__[1:]
        and cls.forward is not bj.Module.forward
        and len(inspect.signature(cls.forward).parameters) > 2
        and member_docstring(cls, "forward") == member_docstring(bj.Module, "forward")
    ]
    assert lacking == []


@each_package
def test_every_config_field_has_a_description(package):
    lacking = [
        f"{name}.{field}"
        for name, cls in exports(package).items()
        if inspect.isclass(cls) and issubclass(cls, bj.Config)
        for field, info in cls.model_fields.items()
        if not info.description
    ]
    assert lacking == []


def test_a_generated_or_inherited_docstring_counts_as_none():
    class Bare(bj.nn.Linear):
        scale: float = 1.0

    class BareConfig(bj.nn.LinearConfig): ...

    assert Bare.__doc__.startswith("Bare(")
    assert (docstring(Bare), docstring(BareConfig)) == ("", "")


def test_the_pages_are_what_the_docstrings_give():
    written = {path.name: path.read_text("utf-8") for path in FOLDER.glob("*.md")}
    pages = api_reference.pages()
    stale = [name for name in sorted(written | pages) if written.get(name) != pages.get(name)]
    assert stale == [], "Run: python -m docs.tools.api_reference"


def test_the_links_on_the_pages_lead_somewhere():
    def anchors(path):
        prose = re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)
        headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
        return {"", *slugs, *(f"{x}-{n}" for x in set(slugs) for n in range(1, slugs.count(x)))}

    links = {
        (FOLDER / (path or page.name), anchor)
        for page in FOLDER.glob("*.md")
        for path, anchor in re.findall(r"\]\(([\w./-]*\.md)?#?([\w-]*)\)", page.read_text("utf-8"))
    }
    known = {path: anchors(path) for path in {path for path, _ in links}}
    assert links
    assert [(path.name, anchor) for path, anchor in links if anchor not in known[path]] == []
