"""Saving pretrained models: to a folder that transformers loads."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import jax

from burnjax import nn
from burnjax._utils.files import write_atomically
from burnjax.core import InputError, Module, named_modules
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule, dotted
from burnjax.models.family import FAMILIES, Family, Fields
from burnjax.models.hub import file_specs, head_of, is_transposed, read_config
from burnjax.store._internal import LazyTensor, lazy_tensor, write_tensors


def save_pretrained(model: Module, folder: str | PathLike[str]) -> None:
    """Write `config.json` and `model.safetensors`, for transformers and for `from_pretrained`.

    LoRA adapters are merged, and quantized weights become floats. The tokenizer is not a part of
    the model, and is not written.

    Raises:
        ValueError: The model is of no known family, or has been changed in a way that its
            `config.json` could not say.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"save_pretrained got a {type(model).__name__} first, but expected (model, folder)."
        )
    model = nn.remove_parametrizations(model)
    family, config = _family_and_config(model)
    head, leaves = head_of(family, config), FlatModule(model).variables()
    fields = _fields(family, config, head)
    _check_described(model, family, fields)
    fields["dtype"] = next(x.array.dtype.name for x in leaves if is_float(x.array))
    arrays, tensors = {leaf.id: leaf.array for leaf in leaves}, {}
    for spec in file_specs(family, config, model, "" if head == "none" else family.prefix):
        if all(id in arrays for id in spec.ids):  # A tie is written once.
            tensor = lazy_tensor(spec, arrays, "full")
            tensors[spec.name] = _transposed(tensor) if is_transposed(family, spec.name) else tensor
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_tensors(Path(folder, "model.safetensors"), tensors, {"format": "pt"})
    write_atomically(
        Path(folder, "config.json"), json.dumps(fields, indent=2, sort_keys=True) + "\n"
    )


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.shape[::-1], tensor.dtype, lambda: tensor.compute().T)


def _family_and_config(model: Module) -> tuple[Family, Any]:
    """Of the families that take a model, that of its config's own class and `model_type` wins."""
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

    return min(found, key=distance)


def _fields(family: Family, config: Any, head: str) -> Fields:
    architecture = next(name for name, each in family.architectures.items() if each == head)
    fields = {"model_type": family.model_type, "architectures": [architecture]}
    if head.endswith("classification"):
        labels = getattr(config, "labels", ()) or [f"LABEL_{n}" for n in range(config.d_output)]
        numbers = {label: number for number, label in enumerate(labels)}
        fields |= {"id2label": dict(enumerate(labels)), "label2id": numbers}  # type: ignore[dict-item]
    return fields | family.write_config(config)


def _check_described(model: Module, family: Family, fields: Fields) -> None:
    """Check that loading would build this model again."""
    try:
        config = read_config(family, json.loads(json.dumps(fields)), None, {})
    except InputError as error:
        raise ValueError(
            f"A {family.model_type} config.json cannot describe this model. {error}"
        ) from None
    ours, theirs = _outline(model), _outline(jax.eval_shape(config.init, jax.random.key(0)))
    for path in {**ours, **theirs}:
        if ours.get(path) != theirs.get(path):
            raise ValueError(
                f"save_pretrained got a model whose {path} is {ours.get(path)}, but its "
                f"config.json would make it {theirs.get(path)}. Use store.save for a changed "
                "model. For a new classifier, pass num_labels to from_pretrained."
            )


def _outline(model: Module) -> dict[str, Any]:
    """All that decides the output in inference, but for the weights' values."""
    modules, statics = named_modules(model), {}
    flat = FlatModule(model, on_static=lambda path, value: statics.update({dotted(path): value}))
    free = {"config", *(f"{path}.prob" for path, x in modules.items() if isinstance(x, nn.Dropout))}
    return {
        **{path: type(module).__name__ for path, module in modules.items() if path},
        **{path: value for path, value in statics.items() if path not in free},
        **{" = ".join(leaf.ids): leaf.array.shape for leaf in flat.leaves},
    }
