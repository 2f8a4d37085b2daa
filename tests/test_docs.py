"""The README and the manual."""

import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest

from burnjax.cli import main
from burnjax.models.family import FAMILIES
from burnjax.run.config.loader import read_tables
from burnjax.run.config.run_config import RunConfig
from docs.tools import config_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def case(page):
    trains = page.name in ("README.md", "tutorial.md")
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * trains)


def text_of(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize("page", [case(page) for page in PAGES if "```python" in text_of(page)])
@mock.patch.dict(FAMILIES)  # A page may register some.
def test_the_code_on_a_page_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    """A block that starts with a file's name is saved as that. Others are run, in their order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    blocks = re.findall(r"```(\w+)\n(.*?)```", text_of(page), re.DOTALL)
    assert any("assert " in code for _, code in blocks)
    names = {"__name__": "__main__"}
    for language, code in blocks:
        if file := re.match(r"# (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "sh":
            for program, *arguments in (shlex.split(x, comments=True) for x in code.splitlines()):
                assert (program, main(arguments)) == ("burnjax", 0)


def test_the_page_of_config_keys_is_what_the_schema_gives():
    advice = "Run: make docs"
    assert text_of(ROOT / "docs/config.md") == config_reference.page(), advice


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_a_ready_config_is_valid(path):
    tables = read_tables(path)
    kinds = {"csv": "bert", "image_folder": "vit", "text": "llama"}
    kinds |= dict.fromkeys(["chat", "preferences", "prompts"], "llama")
    tables["model"].setdefault("kind", kinds.get(tables["data"]["kind"]))  # Spares a download.
    assert RunConfig.from_tables(tables, str(path)).kinds["model"] == tables["model"]["kind"]


def test_every_config_key_has_a_description():
    rows = [line.split(" | ") for line in text_of(ROOT / "docs/config.md").splitlines()]
    keys = [row for row in rows if row[0].startswith("| `")]
    assert len(keys) > 100
    assert [row[0] for row in keys if len(row) < 4 or not row[3].strip(" |")] == []
