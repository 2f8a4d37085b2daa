"""The files in which sentence-transformers says how a model's hidden states become embeddings."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from burnjax import store
from burnjax._utils.files import parse_errors
from burnjax._utils.hub_files import Files
from burnjax.core import InputError, Module
from burnjax.core.devices import to_numpy
from burnjax.core.flatten import FlatModule
from burnjax.models.origin import Origin, origin_of, with_origin
from burnjax.models.pooling import Dense, Pooling, PoolingConfig

Read = Callable[[str], bytes | None]  # From a path in the model's folder to that file, if any.
Settings = dict[str, Any]

_MODULES, _TEXT = "modules.json", "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# The flags of the form that all its versions read, in the order in which they are concatenated.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    **{
        name.lower(): f"torch.nn.modules.activation.{name}"
        for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
    },
}
# Settings that would change the embeddings, each with the value that changes nothing.
_FIXED = {
    **dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding"),
    "use_residual": False,
    "include_prompt": True,
}


class TextSettings(NamedTuple):
    """What sentence-transformers does to a text before the model reads it."""

    max_length: int | None
    lowercase: bool
    prompt: str


def text_settings(files: Files) -> TextSettings:
    text, model = files.settings(_TEXT), files.settings(_MODEL)
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    length = text.get("max_seq_length")
    if length is None and files.optional(_MODULES):
        length = files.settings("tokenizer_config.json").get("model_max_length")
    return TextSettings(length, bool(text.get("do_lower_case")), prompt)


def reader_of(files: Files) -> Read:
    return lambda name: path.read_bytes() if (path := files.optional(name)) else None


def read_pooling(read: Read) -> PoolingConfig | None:
    """Return what the folder's modules do after its Transformer, if it lists any."""
    if not (modules := _modules(read)):
        return None
    kinds = [kind for kind, _ in modules]
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds)):
        raise InputError(
            f"The model's {_MODULES} lists {', '.join(kinds)}, but expected Transformer, Pooling, "
            "any number of Dense, and perhaps Normalize."
        )
    pooling, *others = (_module_settings(read, *module) for module in modules[1:])
    modes = pooling.get("pooling_mode") or [x for x, flag in _FLAGS.items() if pooling.get(flag)]
    options = {
        "modes": [modes] if isinstance(modes, str) else modes or ["mean"],
        "dense": list(map(_dense_options, others[: kinds.count("Dense")])),
        "normalize": "Normalize" in kinds,
        "truncate_dim": _settings(read, _MODEL).get("truncate_dim"),
    }
    return PoolingConfig.from_dict(options)


def supported_pooling(read: Read) -> PoolingConfig | None:
    with contextlib.suppress(InputError):
        return read_pooling(read)
    return None


def _modules(read: Read) -> list[tuple[str, str]]:
    """Return each one's class and folder. A class from another package keeps its whole name."""
    with parse_errors(Path(_MODULES), "a list of sentence-transformers' modules"):
        return [
            (re.sub(r"^sentence_transformers\.(\w+\.)*", "", each["type"]), str(each["path"]))
            for each in json.loads(read(_MODULES) or "[]")
        ]


def _settings(read: Read, name: str) -> Settings:
    with parse_errors(Path(name), "a model's settings"):
        return dict(json.loads(read(name) or "{}"))


def _module_settings(read: Read, kind: str, folder: str) -> Settings:
    name = f"{folder}/config.json"
    if not re.fullmatch(r"\w[\w.-]*", folder) or (kind != "Normalize" and read(name) is None):
        raise InputError(f"The model's {_MODULES} lists a {kind}, but its folder has no {name}.")
    settings = _settings(read, name)
    for key, value in _FIXED.items():
        if settings.get(key) not in (None, value):
            raise InputError(
                f"The model's {name} has {key}={settings[key]!r}, but burnjax has only {value!r}."
            )
    return settings


def _dense_options(settings: Settings) -> Settings:
    given = str(settings.get("activation_function", _ACTIVATIONS["tanh"]))
    name = given.rpartition(".")[2].lower()
    if name not in _ACTIVATIONS or not given.startswith("torch.nn."):
        raise InputError(
            f"The model's Dense has the activation_function {given!r}, but expected PyTorch's "
            f"{', '.join(_ACTIVATIONS)}."
        )
    size, bias = settings.get("out_features"), settings.get("bias", True)
    return {"d_output": size, "bias": bias, "activation": name}


def _dense_folders(read: Read) -> list[str]:
    return [folder for kind, folder in _modules(read) if kind == "Dense"]


def with_pooling(model: Any, config: PoolingConfig, files: Files, key: Any) -> Module:
    """Give a loaded model its pooling. Dense layers that are the folder's get its weights."""
    pooling = config.init(jax.random.key(0) if key is None else key, model.config.d_model)
    own = supported_pooling(read := reader_of(files))
    if own is not None and (own.modes, own.dense) == (config.modes, config.dense):
        paths = (files.first_of(*(f"{x}/{y}" for y in _WEIGHTS)) for x in _dense_folders(read))
        pairs = zip(pooling.dense, paths, strict=True)
        pooling = pooling.replace(dense=[store.load(x, y, layout="pytorch") for x, y in pairs])
    dtype = FlatModule(model).variables()[0].array.dtype
    pooling = pooling.map(lambda _, x: x.astype(dtype))
    pooled: Module = model.replace(pooling=pooling, config=model.config.replace(pooling=config))
    return pooled


def with_pooling_as_files(model: Any) -> Any:
    """Move the pooling out of the model, into the files that it came with."""
    if not isinstance(pooling := getattr(model, "pooling", None), Pooling):
        return model
    origin = origin_of(model) or Origin()
    files = dict(origin.assets)
    if pooling.config != supported_pooling(files.get):
        old = {folder for _, folder in _modules(files.get)}
        files = {name: x for name, x in files.items() if name.partition("/")[0] not in old}
        written = _written(pooling, model.config.d_model, _settings(files.get, _MODEL))
        files |= {name: json.dumps(x, indent=2).encode() for name, x in written.items()}
    for layer, folder in zip(pooling.dense, _dense_folders(files.get), strict=True):
        files.pop(f"{folder}/{_WEIGHTS[1]}", None)
        files[f"{folder}/{_WEIGHTS[0]}"] = _weights_file(layer)
    bare = model.replace(pooling=None, config=model.config.replace(pooling=None))
    return with_origin(bare, origin.replace(assets=files))


def _weights_file(layer: Dense) -> bytes:
    tensors = {x.id: np.ascontiguousarray(to_numpy(x.array)) for x in FlatModule(layer).variables()}
    return safetensors.numpy.save(tensors, {"format": "pt"})


def _written(pooling: Pooling, d_model: int, of_model: Settings) -> dict[str, Any]:
    """Return the JSON files that describe a pooling."""
    config = pooling.config
    modes: Settings = {flag: mode in config.modes for mode, flag in _FLAGS.items()}
    if config.modes != tuple(mode for mode in _FLAGS if mode in config.modes):
        modes = {"pooling_mode": config.modes}
    modules: list[tuple[str, Settings]] = [
        ("Pooling", {"word_embedding_dimension": d_model, **modes})
    ]
    for layer, each in zip(pooling.dense, config.dense, strict=True):
        sizes = {"in_features": layer.linear.d_input, "out_features": each.d_output}
        activation = {"activation_function": _ACTIVATIONS[each.activation]}
        modules.append(("Dense", {**sizes, "bias": each.bias, **activation}))
    modules += [("Normalize", {})] * config.normalize
    files: dict[str, Any] = {_MODULES: []}
    for number, (kind, settings) in enumerate([("Transformer", {}), *modules]):
        path, name = f"{number}_{kind}" if number else "", f"sentence_transformers.models.{kind}"
        files[_MODULES].append({"idx": number, "name": str(number), "path": path, "type": name})
        files |= {f"{path}/config.json": settings} if settings else {}
    if of_model.get("truncate_dim") != config.truncate_dim:
        files[_MODEL] = of_model | {"truncate_dim": config.truncate_dim}
    return files
