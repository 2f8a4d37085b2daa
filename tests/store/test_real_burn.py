"""Burn itself loads what burnjax saves, and the reverse. `tests/burn` is Burn's side."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import nn, store
from burnjax.cli import main
from tests.helpers import drawn
from tests.nn.catalogue import build

ROOT = Path(__file__).parents[2]
FILES = [f"{precision}.{x}" for precision in ("full", "half") for x in ("bpk", "safetensors")]

pytestmark = pytest.mark.skipif(
    "BURNJAX_BURN" not in os.environ or not shutil.which("cargo"),
    reason="Builds Burn, which needs cargo and some minutes. Set BURNJAX_BURN=1.",
)


def cargo_run(project, *arguments, **options):
    command = ["cargo", "run", "--quiet", "--manifest-path", ROOT / project / "Cargo.toml"]
    # The projects share one build of Burn.
    environment = {"CARGO_TARGET_DIR": str(ROOT / "target"), **os.environ}
    done = subprocess.run(
        [*command, *arguments], env=environment, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def wave(*shape):
    return np.sin(0.7 * np.arange(math.prod(shape))).reshape(shape).astype(np.float32)


X, IMAGES = [wave(2, 3, 4)], [wave(2, 4, 3, 5)]
LAYERS = {
    "linear": (nn.LinearConfig(4, 4), X),
    "linear_col": (nn.LinearConfig(4, 4, layout="col"), X),
    "conv1d": (nn.Conv1dConfig(3, 2, 2, dilation=2), X),
    "conv2d": (nn.Conv2dConfig((4, 6), (3, 2), groups=2), IMAGES),
    "conv3d": (nn.Conv3dConfig((2, 3), (2, 1, 2)), [wave(1, 2, 3, 2, 4)]),
    "conv_transpose2d": (nn.ConvTranspose2dConfig((4, 4), (2, 3), stride=2), IMAGES),
    "batch_norm": (nn.BatchNormConfig(4), IMAGES),
    "layer_norm": (nn.LayerNormConfig(4), X),
    "rms_norm": (nn.RmsNormConfig(4), X),
    "group_norm": (nn.GroupNormConfig(2, 4), IMAGES),
    "instance_norm": (nn.InstanceNormConfig(4), IMAGES),
    "embedding": (nn.EmbeddingConfig(5, 3), [np.array([[4, 0, 2]])]),
    "lstm": (nn.LstmConfig(4, 4, True), X),
    "bi_lstm": (nn.BiLstmConfig(4, 3, True), X),
    "gru": (nn.GruConfig(4, 4, True), X),
    "encoder": (nn.TransformerEncoderConfig(4, 6, 2, 2), X),
    "pre_norm_encoder": (nn.TransformerEncoderConfig(4, 6, 2, 2, norm_first=True), X),
    "decoder": (nn.TransformerDecoderConfig(4, 6, 2, 2), [*X, wave(2, 5, 4)]),
}


class Layers(bj.Module):
    __annotations__ = dict.fromkeys(LAYERS, bj.Module)

    def forward(self):
        outputs = {name: getattr(self, name)(*inputs) for name, (_, inputs) in LAYERS.items()}
        return {name: jax.tree.leaves(y)[0].ravel() for name, y in outputs.items()}


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    model = drawn(lambda: Layers(*(build(x, jax.random.key(0)) for x, _ in LAYERS.values())))
    for name in FILES:
        store.save(model, folder / f"burnjax_{name}", precision=name.partition(".")[0])
    return model.valid(), folder, json.loads(cargo_run("tests/burn", *FILES, cwd=folder))


@pytest.mark.parametrize("file", [f"{x}_{name}" for x in ("burnjax", "burn") for name in FILES])
def test_both_give_the_same_outputs_from_a_file(exchanged, file):
    model, folder, in_burn = exchanged
    assert {x.dtype.name for x in store.read(folder / file).values()} == {
        "float16" if "half" in file else "float32"
    }
    outputs = jax.jit(Layers.forward)(store.load(model, folder / file))
    assert outputs.keys() == in_burn[file].keys()
    for name, y in outputs.items():
        np.testing.assert_allclose(y, in_burn[file][name], 1e-5, 1e-5, err_msg=name)


def test_the_rust_example_predicts_as_burnjax_does(tmp_path):
    bj.run.train(ROOT / "configs/digits.toml", tmp_path / "run", overrides=["train.epochs=2"])
    assert main(["export", str(tmp_path / "run"), "--format", "bpk"]) == 0
    four = ROOT / "examples/rust/four.txt"
    digit, probability = cargo_run(
        "examples/rust", tmp_path / "run", input=four.read_text()
    ).split()
    (answer,) = bj.run.load(tmp_path / "run").predict(np.loadtxt(four))
    assert digit == answer["prediction"] == "4"
    assert float(probability) == pytest.approx(answer["probabilities"]["4"], abs=1e-5)
