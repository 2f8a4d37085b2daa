"""A model's LoRA adapters, as PEFT's tensors and config."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from burnjax import nn
from burnjax.core import Module, Param, named_modules
from burnjax.core.devices import to_numpy
from burnjax.core.flatten import FlatModule
from burnjax.core.records import Record
from burnjax.models.family import Family, Fields, head_of
from burnjax.models.origin import Base, Origin
from burnjax.models.peft.config import TASKS, TENSOR_PREFIX, module_name
from burnjax.models.peft.low_rank import LowRank
from burnjax.models.weights import file_specs, is_transposed
from burnjax.nn._internal import Lora, Quantized, identity, lora_scale, weights_by_id
from burnjax.store._internal import TensorSpec

_CLASSIFIERS = ("classifier", "score")  # For its classification tasks, PEFT expects these whole.


def adapter_of(
    model: Module, plain: Module, family: Family, config: Any, origin: Origin, base: Base | None
) -> tuple[Record, Fields]:
    """Return the tensors and the config. `plain` has the shapes of the model once it is merged."""
    head, weights = head_of(family, config), _weights(model)
    prefix = "" if head == "none" else family.prefix
    in_file = {module_name(family, x.name): x for x in file_specs(family, config, plain, prefix)}
    specs = [dataclasses.replace(x, name=name) for name, x in in_file.items()]
    saved = _saved_modules(specs, weights, origin.new_ids, head)
    layers, tensors, updates = named_modules(plain), {}, {}
    for spec in specs:
        parts = [weights[id] for id in spec.ids]
        owners = [layers.get(id.rpartition(".")[0]) for id in spec.ids]
        is_saved = spec.name.startswith(tuple(f"{module}." for module in saved))
        is_adapted = any(isinstance(x, Lora) for x in parts)
        if is_saved or is_adapted:
            _check_has_place(spec.name, owners, is_saved, head)
        if is_saved:
            tensor = spec.join([_values(x) for x in parts])
            tensors[spec.name] = tensor.T if is_transposed(family, spec.name) else tensor
            continue
        if base is not None:
            _check_is_base(base, family, in_file[spec.name], parts)
        if is_adapted:
            module = spec.name.removesuffix(".weight")
            updates[module] = _update(parts, owners)
            tensors |= updates[module].tensors(module, isinstance(owners[0], nn.Embedding))
    if not updates:
        raise ValueError(
            "save_pretrained got merge=False, but the model has no LoRA adapters on frozen "
            "weights. Save it whole, with merge=True."
        )
    tensors |= {copy: tensors[x] for copy, x in family._copies(config).items() if x in tensors}
    modules = {x.name.rpartition(".")[0] for x in specs}
    fields = {
        "peft_type": "LORA",
        "base_model_name_or_path": base and base.name,
        "revision": base and base.revision,
        **_task_fields(family, head),
        **_lora_fields(updates, [x for x in weights.values() if isinstance(x, Lora)]),
        "target_modules": _shortened(updates, modules),
        "modules_to_save": saved or None,
        "fan_in_fan_out": any(is_transposed(family, f"{module}.weight") for module in updates),
        "inference_mode": True,
    }
    return {TENSOR_PREFIX + name: x for name, x in tensors.items()}, fields


def _weights(model: Module) -> dict[str, Any]:
    variables = {id: leaf.content for leaf in FlatModule(model).variables() for id in leaf.ids}
    return variables | weights_by_id(model)


def _values(weight: Any) -> Any:
    is_computed = isinstance(weight, nn.Parametrization)
    return to_numpy(weight.valid().compute() if is_computed else weight.array)


def _saved_modules(
    specs: Sequence[TensorSpec], weights: dict[str, Any], new_ids: Sequence[str], head: str
) -> list[str]:
    """Return the outermost modules with a weight that no low-rank update of the base's gives.

    A tied weight with an adapter is among them, since PEFT would merge that adapter into it twice.
    """
    uses = Counter(identity(x) for x in weights.values() if isinstance(x, Lora))

    def is_trained(weight: Any) -> bool:
        if isinstance(weight, Lora):
            return uses[identity(weight)] > 1 or is_trained(weight.base)
        if isinstance(weight, nn.Parametrization):
            return not isinstance(weight, Quantized)
        return isinstance(weight, Param) and weight.trainable

    found = set()
    for spec in specs:
        if head.endswith("classification") and (top := spec.name.partition(".")[0]) in _CLASSIFIERS:
            found.add(top)
        elif any(id in new_ids or is_trained(weights[id]) for id in spec.ids):
            found.add(spec.name.rpartition(".")[0])
    return sorted(x for x in found if not any(x.startswith(f"{other}.") for other in found))


def _check_is_base(base: Base, family: Family, spec: TensorSpec, parts: list[Any]) -> None:
    frozen = [x.base if isinstance(x, Lora) else x for x in parts]
    if not frozen or any(isinstance(x, nn.Parametrization) for x in frozen):  # Quantized.
        return
    if not base.has(spec.name.removeprefix(family.prefix), spec.join([_values(x) for x in frozen])):
        raise ValueError(
            f"save_pretrained got merge=False, but the frozen {spec.name} is no longer that of "
            f"{base.name}, so the adapter would not fit it. Save nn.without_adapters(model) to a "
            "folder, and pass that as base."
        )


def _check_has_place(name: str, layers: list[Any], is_saved: bool, head: str) -> None:
    # transformers gives an encoder and a decoder their own modules for a shared embedding.
    is_shared = head == "seq2seq_lm" and any(isinstance(x, nn.Embedding) for x in layers)
    if is_shared or not (is_saved or all(isinstance(x, nn.Linear | nn.Embedding) for x in layers)):
        raise ValueError(
            f"A PEFT adapter has no place for the change to {name}. Save the model with "
            "merge=True, or leave that weight, and any that is tied to it, frozen."
        )


def _update(weights: list[Any], layers: list[Any]) -> LowRank:
    parts = [LowRank.of(x) if isinstance(x, Lora) else None for x in weights]
    sizes = [x.weight.array.shape[getattr(x, "layout", "col") == "row"] for x in layers]
    return LowRank.joined(parts, sizes)


def _task_fields(family: Family, head: str) -> Fields:
    """Without a task, PEFT's Auto classes build the base model by its class's name."""
    if task := next((task for task, each in TASKS.items() if each == head), None):
        return {"task_type": task}
    name = next(name for name, each in family.architectures.items() if each == head)
    mapping = {"base_model_class": name, "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": mapping}


def _lora_fields(updates: dict[str, LowRank], loras: list[Lora]) -> Fields:
    use_rslora = all(x.use_rslora for x in loras)
    ranks = {module: len(x.down) for module, x in updates.items()}
    alphas = {
        module: _plain_number(x.scale / lora_scale(1, ranks[module], use_rslora))
        for module, x in updates.items()
    }
    rank, alpha = (Counter(x.values()).most_common(1)[0][0] for x in (ranks, alphas))
    return {
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(module): x for module, x in ranks.items() if x != rank},
        "alpha_pattern": {re.escape(module): x for module, x in alphas.items() if x != alpha},
        "use_rslora": use_rslora,
        "lora_dropout": max(x.dropout for x in loras),
    }


def _plain_number(x: float) -> float:
    """Undo the rounding of a division and its inverse."""
    return int(near) if (near := float(f"{x:.12g}")).is_integer() else near


def _shortened(targets: Iterable[str], modules: set[str]) -> list[str]:
    """PEFT matches the ends of names, so `q_proj` stands for all of them if all are targets."""
    others = modules - set(targets)

    def shortest(name: str) -> str:
        last = name.rpartition(".")[2]
        is_enough = last.endswith("_proj") and not any(x.endswith(f".{last}") for x in others)
        return last if is_enough else name

    return sorted(set(map(shortest, targets)))
