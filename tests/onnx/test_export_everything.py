"""Every op, layer and model gives its output in ONNX Runtime, at sizes unlike the example's."""

import dataclasses

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import models, nn
from burnjax.run.config.schema import KINDS
from burnjax.testing.cases import CASES
from burnjax.testing.properties import for_calls
from tests.helpers import drawn, normal
from tests.models.tiny import CONFIGS, MASK_PAD, TOKENS, tiny
from tests.nn.catalogue import CATALOGUE, build
from tests.onnx.support import Function, assert_same, check_export, in_runtime

pytestmark = pytest.mark.slow

BATCH_AND_LENGTH = {0: "batch", 1: "length"}
REFUSED = """bitwise_left_shift bitwise_right_shift cumprod dropout
max_pool1d_with_indices max_pool2d_with_indices random random_like"""


@pytest.mark.parametrize("op", sorted(CASES.keys() - set(REFUSED.split())))
def test_an_op(path, op):
    def check(call):
        if call.options.get("dropout"):
            call = dataclasses.replace(call, options=call.options | {"dropout": 0.0})
        inputs = call.inputs or [np.zeros(1, np.float32)]
        check_export(path, Function(call.function), inputs, inputs, dynamic={})

    for_calls(op, check, examples=3, sides=(3, 2, 4, 5))


LAYERS = [entry for entry in CATALOGUE if "Loss" not in type(entry[0]).__name__]


@pytest.mark.parametrize(("config", "inputs"), LAYERS, ids=[type(x[0]).__name__ for x in LAYERS])
def test_a_layer(path, key, config, inputs):
    layer = build(config, key)
    layer = drawn(lambda: layer) if layer.params() else layer
    others = [np.concatenate([x, x[:1]]) for x in inputs]
    dynamic = [{0: "batch"} for _ in inputs]
    if isinstance(layer, nn.RelativePositionBias):
        dynamic = [{0: "queries"}, {0: "keys"}]
    elif isinstance(layer, nn.GroupedLinear):
        others[1], dynamic[1] = inputs[1][::-1], {}
    elif inputs[0].shape == (2, 3, 4):
        others[0] = np.concatenate([others[0], others[0][:, :2]], 1)
        dynamic[0] = BATCH_AND_LENGTH
    check_export(path, layer, inputs, others, dynamic=dynamic)


TEXT = {"vocab_size": 13, "max_length": 16, "n_layers": 1}
READY = {
    "mlp": (models.MlpConfig((3, 4), 5), normal(3, 3, 4)),
    "convnet": (models.ConvNetConfig((1, 9, 8), 5), normal(3, 1, 9, 8)),
    "resnet": (models.ResNetConfig(), normal(3, 3, 33, 40)),
    "mobilenet": (models.MobileNetConfig(), normal(3, 3, 33, 40)),
    "lstm": (models.LstmNetConfig((7, 4), 5), normal(3, 7, 4)),
    "dinov2": (
        models.Dinov2Config(
            input_shape=(3, 8, 8), d_output=2, patch_size=(4, 4), d_model=8, n_heads=2, n_layers=1
        ),
        normal(3, 3, 8, 8),
    ),
    "modernbert": (
        models.ModernBertConfig(13, d_model=8, d_ff=8, n_heads=2, n_layers=2, pad_token=0),
        TOKENS,
    ),
    "transformer_classifier": (models.TransformerClassifierConfig(**TEXT, d_output=5), TOKENS),
}


def test_no_ready_model_is_left_out():
    families = {"gpt", "bert", "llama", "qwen3", "vit", "qwen3_5", "gemma3"}
    families |= {"mixtral", "phi3", "qwen3_moe"}
    refused = {"t5", "whisper", "clip", "siglip"}  # `burnjax export` says to use --format hub.
    assert {*READY, *families, *refused} == KINDS["model"].keys()


@pytest.mark.parametrize("kind", READY)
def test_a_ready_model(path, key, kind):
    config, x = READY[kind]
    has_length = kind in ("lstm", "modernbert", "transformer_classifier")
    model = drawn(lambda: config.init(key), scale=0.02 if x.ndim == 4 else 0.1)
    example, dynamic = (x[:2, :4], BATCH_AND_LENGTH) if has_length else (x[:2], None)
    check_export(path, model, [example], [x], dynamic=dynamic)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_pretrained_family_goes_out_and_comes_back(path, name):
    inputs, kwargs, dynamic = [TOKENS, MASK_PAD], ["mask_pad"], BATCH_AND_LENGTH
    if name == "vit":
        inputs, kwargs, dynamic = [normal(3, 2, 8, 12)], [], None
    elif name.endswith("t5"):
        inputs = [TOKENS, TOKENS[:, :5], MASK_PAD]
        dynamic = [BATCH_AND_LENGTH, {0: "batch", 1: "decoded"}, BATCH_AND_LENGTH]
    examples = [x[:2, :4] for x in inputs]
    check_export(path, tiny(name), examples, inputs, kwargs, dynamic=dynamic)
    imported = jax.jit(lambda model, *xs: model(*xs))(bj.onnx.load(path), *inputs)
    assert_same(imported, in_runtime(path, *inputs))
