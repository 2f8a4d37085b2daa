"""Time burnjax's ONNX export of a model in ONNX Runtime, beside PyTorch's exports of the same."""

import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import torch
import transformers

from benchmarks.contenders import in_torch
from burnjax import models, onnx

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROUNDS, ROUND_SECONDS = 15, 0.4


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask_pad):
        return self.model(x, attention_mask=~mask_pad).logits


def exports(model, peer, inputs, free, folder):
    paths = {x: folder / f"{x}.onnx" for x in ("burnjax", "torch-dynamo", "torch-script")}
    names, shapes = ["x", "mask_pad"][: len(inputs)], [free] * len(inputs)
    kwargs = dict(zip(names[1:], inputs[1:], strict=True))
    onnx.export(model, paths["burnjax"], inputs[0], kwargs=kwargs, dynamic=free)
    peer, tensors = peer.eval(), tuple(map(torch.tensor, inputs))
    torch.onnx.export(peer, tensors, paths["torch-dynamo"], dynamic_shapes=shapes, verbose=False)
    axes = dict.fromkeys(names, free)
    torch.onnx.export(
        peer, tensors, paths["torch-script"], input_names=names, dynamic_axes=axes, dynamo=False
    )
    return paths


def runner(path, inputs):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it slows the next.
    session = onnxruntime.InferenceSession(path, options)
    feeds = {x.name: value for x, value in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feeds)[0]


def seconds_per_call(run):
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        run()
        calls += 1
    return elapsed / calls


def race(paths, inputs):
    runners = {name: runner(path, inputs) for name, path in paths.items()}
    for run in runners.values():
        np.testing.assert_allclose(run(), runners["burnjax"](), atol=1e-3)
    seconds = np.array([[seconds_per_call(run) for run in runners.values()] for _ in range(ROUNDS)])
    for name, own in zip(runners, seconds.T, strict=True):
        lead = "{1:.2f} ({0:.2f} to {2:.2f})".format(
            *np.quantile(own / seconds[:, 0], [0.25, 0.5, 0.75])
        )
        print(
            f"  {name:14}{1e3 * statistics.median(own):8.1f} ms   burnjax's lead {lead}", flush=True
        )


def resnet(rng):
    model = models.ResNetConfig().init(jax.random.key(0))
    images = rng.standard_normal((8, 3, 224, 224), np.float32)
    return model, in_torch.resnet(model), [images], {0: "batch"}


def distilbert(rng):
    peer = Logits(transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT))
    inputs = [rng.integers(1000, 9000, (8, 128)), np.arange(128) >= rng.integers(64, 129, (8, 1))]
    return models.from_pretrained(DISTILBERT), peer, inputs, {0: "batch", 1: "length"}


def main():
    for workload in (resnet, distilbert):
        model, peer, inputs, free = workload(np.random.default_rng(0))
        with tempfile.TemporaryDirectory() as folder:
            paths = exports(model, peer, inputs, free, Path(folder))
            for batch in (1, 8):
                print(f"{workload.__name__}, batch {batch}")
                race(paths, [x[:batch] for x in inputs])


if __name__ == "__main__":
    main()
