import itertools

import pytest

from burnjax.data.tabular.inference import find_text
from burnjax.data.tabular.options import TableOptions
from burnjax.data.tabular.prepare import prepare_table


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a new file."""
    numbers = itertools.count()

    def save(content, suffix=".csv"):
        path = tmp_path / f"table{next(numbers)}{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def prepare(save):
    """Prepare a table whose target is `y`, by default with every row in training."""

    def prepare(content, wants_text=False, seed=0, **options):
        if isinstance(content, dict):
            rows = [content, *zip(*content.values(), strict=True)]
            content = "".join("\t".join(map(str, row)) + "\n" for row in rows)
        return prepare_table(
            save(content) if isinstance(content, str | bytes) else content,
            TableOptions(**{"target": "y", "valid_fraction": 0, **options}),
            seed,
            find_text=find_text if wants_text else None,
        )

    return prepare
