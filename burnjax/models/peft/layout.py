"""A model's weights, grouped into the tensors that they are in transformers."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax import nn
from burnjax.core import Module, named_modules
from burnjax.models.family import Family
from burnjax.models.tensor_parts import by_name
from burnjax.models.weights import file_specs
from burnjax.store._internal import TensorSpec


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One weight, or several that are fused by their outputs, in PyTorch's layout.

    Attributes:
        name: In the model's file, where `*` stands for an expert's number.
        module_name: In memory, which is what PEFT goes by.
        layers: Those that hold the weights.
    """

    name: str
    module_name: str
    specs: Sequence[TensorSpec]
    layers: Sequence[Any]

    @property
    def ids(self) -> list[str]:
        return [id for spec in self.specs for id in spec.ids]

    @property
    def shape(self) -> tuple[int, ...]:
        first, *others = (spec.shape for spec in self.specs)
        return (sum(x[0] for x in (first, *others)), *first[1:]) if others else first

    @property
    def takes_lora(self) -> bool:
        kinds = nn.Linear | nn.Embedding | nn.Router
        return self.name.endswith(".weight") and all(isinstance(x, kinds) for x in self.layers)

    @property
    def is_embedding(self) -> bool:
        return any(isinstance(x, nn.Embedding) for x in self.layers)

    @property
    def d_outputs(self) -> list[int]:
        return [spec.part_shape[-2] for spec in self.specs for _ in spec.ids]

    def join(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        given = iter(arrays)
        parts = [spec.join([next(given) for _ in spec.ids]) for spec in self.specs]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def split(self, tensor: NDArray[Any]) -> list[NDArray[Any]]:
        ends = list(itertools.accumulate(spec.shape[0] for spec in self.specs[:-1]))
        parts = zip(self.specs, np.split(tensor, ends) if ends else [tensor], strict=True)
        return [x for spec, part in parts for x in spec.split(part)]


def tensors_of(family: Family, config: Any, model: Module, prefix: str) -> list[Tensor]:
    """`model` has plain weights, or their shapes."""
    layers, tensors = named_modules(model), []
    for name, specs in by_name(file_specs(family, config, model, prefix)).items():
        module_name = name
        for in_file, in_memory in family._renamed_modules.items():
            module_name = module_name.replace(in_file, in_memory)
        own = [layers.get(id.rpartition(".")[0]) for spec in specs for id in spec.ids]
        tensors.append(Tensor(name, module_name, specs, own))
    return tensors
