"""Saving pretrained models: to a folder that transformers loads."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from burnjax import nn
from burnjax._utils.files import write_atomically
from burnjax._utils.hub_files import Files
from burnjax._utils.logging import logger
from burnjax.core import InputError, Module, named_modules
from burnjax.core.devices import to_numpy
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule, dotted
from burnjax.core.memory_maps import release_pages
from burnjax.core.sharding import writing_together
from burnjax.models.assets import GENERATION_CONFIG, replace_assets, unlinked
from burnjax.models.config_json import (
    LABEL_FIELDS,
    labels_of,
    read_config,
    stated_head,
    updated_fields,
    written_fields,
)
from burnjax.models.family import FAMILIES, Family, Fields, family_for, head_of
from burnjax.models.generation_config import with_generation_config, written_generation_config
from burnjax.models.hub import holds_run
from burnjax.models.origin import Base, Origin, origin_of
from burnjax.models.peft.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from burnjax.models.peft.reading import LABELS
from burnjax.models.peft.writing import adapter_of
from burnjax.models.sentence_transformers import with_pooling_as_files
from burnjax.models.tensor_parts import as_in_file, by_name
from burnjax.models.weights import file_specs, is_transposed
from burnjax.store._internal import LazyTensor, lazy_tensor, write_tensors

_OLDER_WEIGHTS = (
    *("model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"),
)


def save_pretrained(
    model: Module,
    folder: str | PathLike[str],
    merge: bool = True,
    *,
    base: str | PathLike[str] | None = None,
) -> None:
    """Write a folder for transformers and for `from_pretrained`, with all that the model came with.

    That is its tokenizer, chat template, generation config and processor, the files of
    sentence-transformers, and the tensors and the fields of `config.json` that burnjax does not
    use. Quantized weights become floats. An older save in the folder is replaced. If the model is
    sharded over several processes, each must call this, and the first writes.

    Args:
        model: A model of a registered family.
        folder: It is made if need be.
        merge: Whether to add any LoRA adapters into the weights. Otherwise this writes a PEFT
            adapter: those adapters, the modules that train in full, and the tokenizer.
        base: The name or folder that the adapter gives as its base model. By default, that which
            the model was loaded from.

    Raises:
        ValueError: The model is of no known family, or has been changed in a way that its
            `config.json` could not say. Or the folder holds a run, or would hold both a model and
            an adapter. Or the weights under the adapters are no longer those of the base.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"save_pretrained got a {type(model).__name__} first, but expected (model, folder)."
        )
    if merge and base is not None:
        raise ValueError("save_pretrained got base, which is for an adapter. Pass merge=False.")
    _check_folder(folder := Path(folder), merge)
    with writing_together(model) as writes:
        if isinstance(pooling := getattr(model, "pooling", None), Module):
            model = model.replace(pooling=nn.remove_parametrizations(pooling))
        if merge:
            _save_whole(with_pooling_as_files(model), folder if writes else None)
        else:
            model = with_pooling_as_files(model) if isinstance(pooling, Module) else model
            _save_adapter(model, folder if writes else None, base)


@dataclasses.dataclass(frozen=True)
class Described:
    """A model of plain weights, as the files of a pretrained one describe it."""

    family: Family
    config: Any
    origin: Origin
    fields: Fields  # The config.json.
    assets: dict[str, bytes]

    @classmethod
    def of(cls, model: Module) -> Self:
        origin, (family, config) = origin_of(model) or Origin(), family_and_config(model)
        loaded = None
        if _family_of(origin, config) is family:
            loaded = read_config(family, origin.fields, head_of(family, config), {})
            loaded = with_generation_config(loaded, _HeldFiles(origin), dict(origin.fields))
        else:
            origin = Origin(origin.fields, origin.assets, base=origin.base)
        fields = _fields(model, family, config, origin, loaded)
        assets = {**origin.assets, **_generation_config(config, origin, loaded, fields)}
        return cls(family, config, origin, fields, assets)


def _save_adapter(model: Module, folder: Path | None, given: str | PathLike[str] | None) -> None:
    plain = jax.eval_shape(nn.remove_parametrizations, model)
    own = Described.of(plain)
    origin = origin_of(model) or own.origin  # JAX may have cached an equal one, of another base.
    base = origin.base if given is None else Base(os.fspath(given))
    tensors, fields = adapter_of(model, plain, own.family, own.config, origin, base)
    metadata = {"format": "pt"}
    if head_of(own.family, own.config).endswith("classification"):
        metadata[LABELS] = json.dumps({k: x for k, x in own.fields.items() if k in LABEL_FIELDS})
    if folder is None:
        return
    if base is None:
        logger.warning("The adapter in %s names no base model. To name one, pass base.", folder)

    holds_adapter = (folder / ADAPTER_CONFIG).exists()
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(unlinked(folder, ADAPTER_WEIGHTS), tensors, metadata)
    replace_assets(folder, own.assets, holds_adapter)
    write_atomically(unlinked(folder, ADAPTER_CONFIG), _json(fields))


def _save_whole(model: Module, folder: Path | None) -> None:
    """Without a folder, only help the process that writes."""
    model, arrays = _merged_lazily(model)
    own = Described.of(model)
    arrays, fields = _narrowed(arrays, own.origin), dict(own.fields)
    if (dtype := next(x.dtype.name for x in arrays.values() if is_float(x))) != own.origin.dtype:
        fields |= dict.fromkeys({"dtype", *fields.keys() & {"torch_dtype"}}, dtype)
    tensors = _tensors(model, own.family, own.config, own.origin, arrays)
    if folder is None:
        write_tensors(None, tensors, {})
        return

    holds_model = (folder / "config.json").exists()
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(unlinked(folder, "model.safetensors"), tensors, {"format": "pt"})
    replace_assets(folder, own.assets, holds_model)
    write_atomically(unlinked(folder, "config.json"), _json(fields))
    for pattern in _OLDER_WEIGHTS if holds_model else ():
        for path in list(folder.glob(pattern)):
            path.unlink()


def _check_folder(folder: Path, merge: bool) -> None:
    if holds_run(folder):
        raise ValueError(
            f"{folder} holds a run, whose own model.safetensors would be lost. Save to another "
            f"folder, such as {folder / 'hub'}."
        )
    if not merge and (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds a model, to which transformers would apply the adapter. Save to "
            "another folder."
        )
    if merge and (folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{folder} holds a PEFT adapter, which transformers would apply to the saved model. "
            "Save to another folder."
        )


class _HeldFiles(Files):
    def __init__(self, origin: Origin) -> None:
        super().__init__(Path("the model"))
        self._assets = origin.assets

    def settings(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self._assets.get(name, "{}")))


def family_and_config(model: Module) -> tuple[Family, Any]:
    """The family that it was loaded as wins, and then that of its config's class and type."""
    configs = ((family, family._config_of(model)) for family in reversed(FAMILIES.values()))
    found = [(family, x) for family, x in configs if isinstance(x, family.config_class)]
    if not found:
        raise ValueError(
            f"save_pretrained got a {type(model).__name__}, but expected a model of the families "
            f"{', '.join(FAMILIES)}. Use store.save with layout='pytorch'."
        )

    def distance(pair: tuple[Family, Any]) -> tuple[int, bool]:
        family, config = pair
        is_other_type = getattr(config, "model_type", family.model_type) != family.model_type
        return type(config).__mro__.index(family.config_class), is_other_type

    family, config = min(found, key=distance)
    return _family_of(origin_of(model) or Origin(), config) or family, config


def _family_of(origin: Origin, config: Any) -> Family | None:
    """Return the family that the model was loaded as, unless it has since become another."""
    with contextlib.suppress(InputError):
        family = family_for(origin.fields)
        is_variant = all(getattr(config, name, None) == x for name, x in family._variant.items())
        return family if type(config) is family.config_class and is_variant else None
    return None


def _fields(model: Module, family: Family, config: Any, origin: Origin, loaded: Any) -> Fields:
    """Return a config.json from which loading would build this model again."""
    try:
        if loaded is not None:
            fields = updated_fields(family, origin.fields, loaded, config)
        else:
            fields = written_fields(family, config)
            if len(labels_of(origin.fields)) == getattr(config, "d_output", None):  # A run's.
                fields |= {k: x for k, x in origin.fields.items() if k in LABEL_FIELDS}
        described = read_config(family, fields, None, {})
    except InputError as error:
        raise ValueError(
            f"A {family.model_type} config.json cannot describe this model. {error}"
        ) from None
    ours, theirs = _outline(model), _outline(jax.eval_shape(described.init, jax.random.key(0)))
    for path in {**ours, **theirs}:
        if ours.get(path) != theirs.get(path):
            raise ValueError(
                f"save_pretrained got a model whose {path} is {ours.get(path)}, but its "
                f"config.json would make it {theirs.get(path)}. Use store.save for a changed "
                "model. For a new classifier, pass num_labels to from_pretrained."
            )
    return fields


def _outline(model: Module) -> dict[str, Any]:
    """All that decides the output in inference, but for the weights' values."""
    modules, statics = named_modules(model), {}
    flat = FlatModule(model, on_static=lambda path, value: statics.update({dotted(path): value}))
    rates = (f"{path}.prob" for path, x in modules.items() if isinstance(x, nn.Dropout))
    free = {"config", "origin", *rates}
    return {
        **{path: type(module).__name__ for path, module in modules.items() if path},
        **{path: value for path, value in statics.items() if path not in free},
        **{" = ".join(leaf.ids): leaf.array.shape for leaf in flat.leaves},
    }


def _generation_config(
    config: Any, origin: Origin, loaded: Any, fields: Fields
) -> dict[str, bytes]:
    """Return the file, if it differs from what the model came with."""
    if getattr(config, "generation", None) is None:
        return {}
    now = written_generation_config(config)
    before = None if loaded is None else written_generation_config(loaded)
    if now == before:
        return {}
    # Beside this file, transformers no longer reads them from config.json.
    tokens = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
    own = _HeldFiles(origin).settings(GENERATION_CONFIG)
    own = own or {name: fields[name] for name in tokens if fields.get(name) is not None}
    kept = {k: x for k, x in own.items() if k not in {*(before or ()), "_from_model_config"}}
    return {GENERATION_CONFIG: _json(kept | now).encode()}


def _merged_lazily(model: Module) -> tuple[Module, dict[str, Any]]:
    """Return the plain model's structure, and its arrays. Each is merged only as it is written."""
    arrays = {leaf.id: leaf.array for leaf in FlatModule(model).variables()}
    parts = {k: x for k, x in named_modules(model).items() if isinstance(x, nn.Parametrization)}
    if not parts:
        return model, arrays

    def merged(id: str, like: Any) -> LazyTensor:
        return LazyTensor(like.shape, like.dtype, lambda: to_numpy(parts[id].valid().compute()))

    plain = jax.eval_shape(nn.remove_parametrizations, model)
    leaves = FlatModule(plain).variables()
    return plain, {x.id: merged(x.id, x.array) if x.id in parts else arrays[x.id] for x in leaves}


def _narrowed(arrays: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """Weights that came in 16 bits go back to them, as long as no value changes by that."""
    if origin.dtype not in ("bfloat16", "float16"):
        return arrays
    dtype = jnp.dtype(origin.dtype)

    def narrow(array: Any) -> Any:
        with np.errstate(over="ignore"):
            return to_numpy(array).astype(dtype)

    wide = {id: x for id, x in arrays.items() if x.dtype == jnp.float32}
    for values in map(to_numpy, wide.values()):
        if not np.array_equal(narrow(values).astype(np.float32), values):
            return arrays
        release_pages()
    lazy = {id: LazyTensor(x.shape, dtype, functools.partial(narrow, x)) for id, x in wide.items()}
    return arrays | lazy


def _tensors(
    model: Module, family: Family, config: Any, origin: Origin, arrays: Mapping[str, Any]
) -> dict[str, Any]:
    head, tensors = head_of(family, config), dict[str, Any]()
    prefix = "" if head == "none" else family.prefix
    if origin.prefix is not None and stated_head(family, origin.fields) == head:
        prefix, tensors = origin.prefix, dict(origin.tensors)
    for name, specs in by_name(file_specs(family, config, model, prefix)).items():
        if all(id in arrays for spec in specs for id in spec.ids):  # A tie is written once.
            parts = as_in_file(name, [lazy_tensor(spec, arrays, "full") for spec in specs])
            tensors |= {
                k: _transposed(x) if is_transposed(family, k) else x for k, x in parts.items()
            }
    return tensors | {copy: tensors[name] for copy, name in family._copies(config).items()}


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.shape[::-1], tensor.dtype, lambda: tensor.compute().T)


def _json(fields: Fields) -> str:
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"
