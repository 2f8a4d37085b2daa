"""`inspect`, `convert` and `export`, and the keys that freeze a model."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from burnjax import models, store
from burnjax.cli import main
from burnjax.run.trained import load_run
from tests.helpers import assert_trees_equal, make_tied, normal, write_idx_folder

WITHOUT_BURNJAX = """
import json, pathlib, sys, jax, numpy
exported = jax.export.deserialize(bytearray(pathlib.Path("run/model.stablehlo").read_bytes()))
outputs = [exported.call(numpy.load("x.npy")[:count]).tolist() for count in (1, 5)]
assert "burnjax" not in sys.modules
print(json.dumps(outputs[1]))
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.save(make_tied(), "x.safetensors", layout="pytorch")
    write_idx_folder(Path("images"))
    model = 'model = {kind = "convnet", channels = [2], hidden = []}'
    Path("run.toml").write_text(
        f'data = {{kind = "idx", path = "images"}}\n{model}\ntrain.epochs = 1'
    )


def test_convert_keeps_the_layout_and_inspect_shows_it(capsys):
    assert main(["convert", "x.safetensors", "y.bpk", "--precision", "half"]) == 0
    assert "Burn expects its own" in capsys.readouterr().err
    assert_trees_equal(store.load(make_tied(), "y.bpk"), make_tied())
    assert main(["inspect", "y.bpk"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "embedding    float16   [2, 2]",
        "head.weight  float16   [2, 2]",
        "2 tensors, 8 values, 16 bytes; layout: pytorch",
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect none.bpk", "Cannot read none.bpk: No such file"),
        ("inspect run.toml", "expected a name that ends in"),
        ("convert x.safetensors y.pt", "save a .safetensors file"),
        ("convert x.safetensors ./x.safetensors", "is the file to convert"),
        ("export images", "holds no run"),
        ("train run.toml --set model.freeze=blocks", "Did you mean 'blocks.*'"),
        ("train run.toml --set model.freeze=*", "leaves nothing to train"),
        ("train run.toml --set model.pretrained=images", "needs model.kind to be bert or"),
        ("train run.toml --set model={kind='resnet',pretrained='images'}", "has no config.json"),
        ("train run.toml --set model={kind='resnet',pretrained='../no/such'}", "is no folder"),
    ],
)
def test_a_fault_exits_with_2_and_writes_nothing(capsys, command, message):
    before = sorted(Path().rglob("*"))
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.slow
def test_a_frozen_run_exports_for_burn_and_for_a_process_without_burnjax():
    assert main(["train", "run.toml", "--set", "model.freeze=true", "--out", "run"]) == 0
    assert main(["export", "run"]) == 0
    trained = load_run(Path("run"))
    model, scaling = trained.model, trained.preprocessing
    start = models.ConvNetConfig((1, 6, 6), 3, channels=[2], hidden=[]).init(jax.random.key(0))
    assert_trees_equal(model.blocks, start.valid().blocks)
    assert (model.head.output.bias.value != start.head.output.bias.value).all()
    assert_trees_equal(store.read("run/model.bpk"), model.into_record())

    np.save("x.npy", x := 100 * normal(5, 1, 6, 6))
    outputs = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_BURNJAX]))
    np.testing.assert_allclose(outputs, jax.jit(model)(scaling.inputs(x)), atol=1e-5)
