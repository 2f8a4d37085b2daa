"""A model's LoRA adapters, as PEFT's tensors and config."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from burnjax import nn
from burnjax.core import Module, Param
from burnjax.core.devices import to_numpy
from burnjax.core.flatten import FlatModule
from burnjax.core.records import Record
from burnjax.models.family import Family, Fields, head_of
from burnjax.models.origin import Base, Origin
from burnjax.models.peft.config import TASKS, TENSOR_PREFIX
from burnjax.models.peft.layout import Tensor, tensors_of
from burnjax.models.peft.low_rank import LowRank
from burnjax.models.tensor_parts import is_per_expert
from burnjax.models.weights import is_transposed, matches
from burnjax.nn._internal import Lora, Quantized, identity, lora_scale, weights_by_id

_CLASSIFIERS = ("classifier", "score")  # For its classification tasks, PEFT expects these whole.


def adapter_of(
    model: Module, plain: Module, family: Family, config: Any, origin: Origin, base: Base | None
) -> tuple[Record, Fields]:
    """Return the tensors and the config. `plain` has the shapes of the model once it is merged."""
    head, weights = head_of(family, config), _weights(model)
    prefix = family.prefix.partition(".")[2] if head == "none" else family.prefix
    listed = tensors_of(family, config, plain, prefix)
    saved = _saved_modules(listed, weights, origin.new_ids, head)
    tensors, updates = {}, {}
    for tensor in listed:
        name, parts = tensor.module_name, [weights[id] for id in tensor.ids]
        if name.startswith(tuple(f"{module}." for module in saved)):
            _check_has_place(family, tensor, not is_per_expert(name), head)
            values = tensor.join([_values(x) for x in parts])
            tensors[name] = values.T if is_transposed(family, name) else values
            continue
        if base is not None:
            _check_is_base(base, tensor.name.removeprefix(prefix), tensor, parts)
        if any(isinstance(x, Lora) for x in parts):
            _check_has_place(family, tensor, tensor.takes_lora, head)
            own = [LowRank.of(x) if isinstance(x, Lora) else None for x in parts]
            joined = LowRank.joined(own, tensor.d_outputs)
            for module, update in joined.by_expert(name.removesuffix(".weight")).items():
                updates[module] = update
                tensors |= update.tensors(module, tensor.is_embedding)
    if not updates:
        raise ValueError(
            "save_pretrained got merge=False, but the model has no LoRA adapters on frozen "
            "weights. Save it whole, with merge=True."
        )
    tensors |= {copy: tensors[x] for copy, x in family._copies(config).items() if x in tensors}
    modules = {x.module_name.rpartition(".")[0].replace("*", "0") for x in listed}
    fields = {
        "peft_type": "LORA",
        "base_model_name_or_path": base and base.name,
        "revision": base and base.revision,
        **_task_fields(family, head),
        **_lora_fields(updates, [x for x in weights.values() if isinstance(x, Lora)]),
        "target_modules": sorted(updates) if _has_tower(family) else _shortened(updates, modules),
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
    tensors: Sequence[Tensor], weights: dict[str, Any], new_ids: Sequence[str], head: str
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
    for tensor in tensors:
        if head.endswith("classification") and (top := tensor.name.split(".")[0]) in _CLASSIFIERS:
            found.add(top)
        elif any(id in new_ids or is_trained(weights[id]) for id in tensor.ids):
            found.add(tensor.module_name.rpartition(".")[0])
    return sorted(x for x in found if not any(x.startswith(f"{other}.") for other in found))


def _check_is_base(base: Base, name: str, tensor: Tensor, parts: list[Any]) -> None:
    frozen = [x.base if isinstance(x, Lora) else x for x in parts]
    if not frozen or any(isinstance(x, nn.Parametrization) for x in frozen):  # Quantized.
        return
    if not base.has(name, tensor.join([_values(x) for x in frozen])):
        raise ValueError(
            f"save_pretrained got merge=False, but the frozen {name} is no longer that of "
            f"{base.name}, so the adapter would not fit it. Save nn.without_adapters(model) to a "
            "folder, and pass that as base."
        )


def _check_has_place(family: Family, tensor: Tensor, fits: bool, head: str) -> None:
    # transformers gives an encoder and a decoder their own modules for a shared embedding.
    is_shared = head == "seq2seq_lm" and tensor.is_embedding
    is_in_a_module = "." in tensor.name and not matches(tensor.name, family._split_modules)
    if is_shared or not (fits and is_in_a_module):
        raise ValueError(
            f"A PEFT adapter has no place for the change to {tensor.name}. Save the model with "
            "merge=True, or leave that weight, and any that is tied to it, frozen."
        )


def _has_tower(family: Family) -> bool:
    """A task may load its language model alone, under other names. Whole names then fail loudly."""
    return bool(family._towers) and "language_model" in family.prefix


def _task_fields(family: Family, head: str) -> Fields:
    """Without a task, PEFT's Auto classes build the base model by its class's name."""
    task = next((task for task, each in TASKS.items() if each == head), None)
    if task and not (head == "causal_lm" and _has_tower(family)):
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
        is_specific = "_proj" in last or ".experts." in name  # As `output` would not be.
        is_enough = is_specific and not any(x.endswith(f".{last}") for x in others)
        return last if is_enough else name

    return sorted(set(map(shortest, targets)))
