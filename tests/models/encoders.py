"""Tiny encoders, and folders as sentence-transformers writes them."""

import functools
import json

import jax
import numpy as np
import safetensors.numpy

from burnjax import models
from tests.helpers import drawn, normal

_LAYERS = {"d_model": 8, "d_ff": 16, "n_heads": 2, "n_layers": 2}
_TOWERS = {"input_shape": (3, 8, 8), "patch_size": (4, 4), "max_positions": 8}
_TOWERS |= dict.fromkeys(["vision", "text"], _LAYERS | {"n_layers": 1})

CONFIGS = {
    "bert": models.BertConfig(13, pad_token=0, **_LAYERS | {"n_layers": 1}),
    "qwen3": models.Qwen3Config(13, **_LAYERS | {"n_layers": 1}),
    "modernbert": models.ModernBertConfig(13, pad_token=0, local_attention=2, **_LAYERS),
    "dinov2": models.Dinov2Config(head="none", image_size=12, patch_size=(4, 4), **_LAYERS),
    "clip": models.ClipConfig(13, eos_token=3, d_projection=6, **_TOWERS),
    "siglip": models.SiglipConfig(13, **_TOWERS),
}


@functools.cache
def tiny(name):
    return drawn(lambda: CONFIGS[name].init(jax.random.key(0))).valid()


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *modules):
    """A module is its class and its settings. Return each dense layer's weight and bias."""
    listed, dense = [{"path": "", "type": "sentence_transformers.models.Transformer"}], []
    for number, (kind, settings) in enumerate(modules, 1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if settings is not None:
            write_json(folder / f"{number}_{kind}/config.json", settings)
        if kind == "Dense":
            shape = settings["out_features"], settings["in_features"]
            dense.append((normal(*shape, seed=number), normal(shape[0])))
            tensors = dict(
                zip(["linear.weight", "linear.bias"], map(np.array, dense[-1]), strict=True)
            )
            safetensors.numpy.save_file(tensors, folder / f"{number}_{kind}/model.safetensors")
    write_json(folder / "modules.json", listed)
    return dense
