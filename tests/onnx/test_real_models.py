"""Files that other tools wrote import, match ONNX Runtime, and fine-tune."""

import jax
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import models, nn
from tests.helpers import downloads, normal
from tests.onnx.support import assert_same, in_runtime

pytestmark = downloads


def loss_before_and_after(model, logits_of, labels, rate):
    optimizer, params = optax.adam(rate), model.params()

    @jax.jit
    def step(model, params, state):
        def loss(params):
            logits = logits_of(model.with_params(params))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state)
        return value, optax.apply_updates(params, updates), state

    losses, state = [], optimizer.init(params)
    for _ in range(12):
        value, params, state = step(model, params, state)
        losses.append(float(value))
    return losses[0], losses[-1]


def test_minilm(key):
    import huggingface_hub

    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokens = np.random.default_rng(0).integers(1000, 9000, (4, 9))
    inputs = tokens, (np.arange(9) < [[9], [5], [7], [2]]).astype(int), np.zeros_like(tokens)
    model = bj.onnx.load(path)
    assert_same(jax.jit(lambda model, *xs: model(*xs))(model, *inputs), in_runtime(path, *inputs))
    adapted = nn.apply_lora(model, 4, key=key, pattern=("*query*", "*value*"))
    assert len(adapted.params()) == 24
    before, after = loss_before_and_after(
        adapted, lambda x: x(*inputs)[:, 0, :4], np.arange(4), 1e-2
    )
    assert after < before / 2


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_resnet_that_pytorch_exported(path, key, dynamo):
    import torch

    from benchmarks.contenders import in_torch

    free = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"images": [0]}}
    source = in_torch.resnet(models.ResNetConfig().init(key)).eval()
    torch.onnx.export(
        source, (torch.zeros(2, 3, 64, 64),), path, input_names=["images"], dynamo=dynamo, **free
    )
    model, images = bj.onnx.load(path), normal(3, 3, 64, 64)
    assert_same(jax.jit(lambda model, x: model(x))(model, images), in_runtime(path, images))
    before, after = loss_before_and_after(model, lambda x: x(images), np.arange(3), 1e-4)
    assert after < before / 2
