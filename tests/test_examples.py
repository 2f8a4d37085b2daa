"""The examples, and the Python in the README and the docs."""

import re
from pathlib import Path

import pytest

from examples import functional_loop

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


def test_the_functional_loop_learns():
    assert functional_loop.main(epochs=5) > 0.93


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert " in code
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
