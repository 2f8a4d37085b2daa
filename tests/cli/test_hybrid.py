"""Qwen3.5 and Gemma 3 train from a config."""

import json
from pathlib import Path

import pytest

from burnjax import models, store
from tests.cli.test_fine_tuning import WORDS, write_model
from tests.models.test_hybrid import CONFIGS, TOWERS, add_tower, tiny

pytestmark = [pytest.mark.slow, pytest.mark.release]


@pytest.mark.parametrize("name", CONFIGS)
def test_from_scratch(run, name):
    Path("t.txt").write_text("abac" * 300)
    Path("run.toml").write_text(
        'data = {kind = "text", path = "t.txt", length = 8}\noptimizer.lr = 0.01\n'
        f'model = {{kind = "{name}", d_model = 16, d_ff = 8, n_heads = 2, n_layers = 1}}'
    )
    run("train run.toml --out run --set train.batch_size=8")
    # What follows an "a" depends on the letter before it.
    assert run("generate run --prompt ab --tokens 5 --temperature 0").out == "abacaba\n"


@pytest.mark.parametrize("name", CONFIGS)
def test_lora_beside_a_vision_tower(run, name):
    write_model(name, tiny(name))
    add_tower(name, Path(name))
    Path("t.txt").write_text("good film bad plot " * 200)
    Path("run.toml").write_text(
        'data = {kind = "text", path = "t.txt", length = 8}\n'
        f'model = {{pretrained = "{name}", lora = {{rank = 4, alpha = 8}}}}\noptimizer.lr = 0.03'
    )
    run("train run.toml --out run")
    run("export run --format hub --out hub")
    tokens = models.from_pretrained("hub").generate([[WORDS.index("good")]], 4, temperature=0)
    assert [WORDS[x] for x in tokens[0].tolist()] == ["good", "film", "bad", "plot", "good"]
    assert store.read("hub/model.safetensors")[TOWERS[name][2]].tolist() == [[1, 0], [0, 1]]
    assert json.loads(Path("hub/config.json").read_text())["vision_config"] == {"depth": 1}
