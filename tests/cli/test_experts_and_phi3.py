"""Mixtral, Qwen3-MoE and Phi-3, trained from a config: from scratch, and then with QLoRA."""

import json
from pathlib import Path

import pytest

from burnjax import models
from burnjax.run.trained import load_run

pytestmark = pytest.mark.slow

TEXT = """
data = {kind = "text", path = "t.txt", length = 8}
optimizer.lr = 0.02
train = {epochs = 6, batch_size = 8}
"""
SIZES = "d_model = 16, d_ff = 16, n_heads = 2, n_layers = 1"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", "d_expert = 8, n_experts = 4"),
        pytest.param("mixtral", "n_experts = 4, router_jitter = 0.1", marks=pytest.mark.release),
        pytest.param("phi3", "partial_rotary_factor = 0.5", marks=pytest.mark.release),
    ],
)
@pytest.mark.release
def test_it_trains_from_scratch_and_its_export_takes_adapters(run, kind, options):
    Path("t.txt").write_text("good film bad plot " * 200)
    Path("new.toml").write_text(f'{TEXT}model = {{kind = "{kind}", {SIZES}, {options}}}')
    scores = json.loads(run("train new.toml --out new").out)["valid"]
    assert scores["loss"] < 1.5
    assert ("auxiliary_loss" in scores) == (kind != "phi3")
    run("export new --format hub --out hub")
    assert models.from_pretrained("hub").config.model_type == kind

    Path("t.txt").write_text("dog om dam lip top " * 200)
    Path("lora.toml").write_text(f'{TEXT}model = {{pretrained = "hub", lora = 4, quantize = 8}}')
    run("train lora.toml --out lora")
    lines = map(json.loads, Path("lora/metrics.jsonl").read_text().splitlines())
    first, *_, last = (line["loss"] for line in lines if line["split"] == "train")
    assert last < first / 2
    trained = load_run(Path("lora")).model.params()
    assert all("lora" in id for id in trained)
    assert any("mlp.experts.down" in id for id in trained) == (kind != "phi3")
