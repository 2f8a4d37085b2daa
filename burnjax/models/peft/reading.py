"""Reading a PEFT adapter, and putting it on its base model."""

import dataclasses
import functools
import json
import re
from collections.abc import Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from burnjax import store
from burnjax._utils.files import parse_errors
from burnjax._utils.hub_files import Files
from burnjax.core import InputError, Module, Param
from burnjax.core.devices import to_numpy
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule
from burnjax.core.records import Record
from burnjax.models.family import Family, Fields, head_of, renamed
from burnjax.models.peft.config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    TASKS,
    TENSOR_PREFIX,
    AdapterConfig,
)
from burnjax.models.peft.layout import Tensor, tensors_of
from burnjax.models.peft.low_rank import LowRank
from burnjax.models.tensor_parts import is_per_expert
from burnjax.models.weights import is_transposed
from burnjax.nn._internal import Lora, TrainedCopy, identity, with_replaced
from burnjax.store._internal import read_tensors

M = TypeVar("M", bound=Module)

LABELS = "burnjax_labels"  # In the tensors' metadata, since PEFT has no place for them.
_FACTOR = re.compile(r"(.+)\.(?:lora_([AB])\.weight|lora_embedding_([AB]))")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """An adapter for a model of this family. Its tensors go by their names in that model."""

    files: Files
    config: AdapterConfig
    family: Family

    @functools.cached_property
    def _file(self) -> tuple[Record, dict[str, str]]:
        path = self.files.first_of(ADAPTER_WEIGHTS, "adapter_model.bin")
        tensors, metadata = (
            read_tensors(path) if path.name == ADAPTER_WEIGHTS else (store.read(path), {})
        )
        if not tensors:
            raise self._misfit("it holds no tensors.")
        return {name.removeprefix(TENSOR_PREFIX): x for name, x in tensors.items()}, metadata

    @functools.cached_property
    def _updates(self) -> dict[str, LowRank]:
        factors: dict[tuple[str, bool], Record] = {}
        for name, x in self._file[0].items():
            if found := _FACTOR.fullmatch(name):
                factors.setdefault((found[1], bool(found[3])), {})[found[2] or found[3]] = x
        return {
            self._short(f"{module}.weight"): self._low_rank(module, is_embedding, pair)
            for (module, is_embedding), pair in factors.items()
        }

    def _low_rank(self, module: str, is_embedding: bool, pair: Record) -> LowRank:
        if len(pair) != 2:
            raise self._misfit(f"{module} has only one of its two factors.")
        a, b, rank = pair["A"], pair["B"], self.config.rank(module)
        if (a.ndim, b.ndim) != (2, 2):
            raise self._misfit(f"it adapts {module}, which is no Linear layer or embedding.")
        if not len(a) == b.shape[1] == rank:
            raise self._misfit(
                f"{module} has factors of shapes {a.shape} and {b.shape}, but {ADAPTER_CONFIG} "
                f"gives it the rank {rank}."
            )
        return LowRank(*((b.T, a.T) if is_embedding else (a, b)), self.config.scale(module))

    @functools.cached_property
    def _whole(self) -> Record:
        """`modules_to_save`, and the embeddings that PEFT saves beside their adapters."""
        named = {
            self._short(name.replace(".base_layer.", ".")): x
            for name, x in self._file[0].items()
            if not _FACTOR.fullmatch(name)
        }
        return {name: x.T if is_transposed(self.family, name) else x for name, x in named.items()}

    def _short(self, name: str) -> str:
        """Beside a vision tower, the prefix depends on the class that the base was loaded as."""
        family = self.family
        for old, new in family._renames.items():
            name = name.replace(old, new)
        others = (*family._other_prefixes, "model.") if family._other_prefixes else ()
        prefixes = (x for x in (family.prefix, *others) if name.startswith(x))
        return name.removeprefix(max(prefixes, key=len, default=""))

    @property
    def head(self) -> str | None:
        """That of the model which it was trained on, if its config tells."""
        architecture = (self.config.auto_mapping or {}).get("base_model_class", "")
        head = TASKS.get(self.config.task_type or "") or self.family.architectures.get(architecture)
        heads = self.family.architectures.values()
        if head == "sequence_classification" and "image_classification" in heads:
            return "image_classification"
        return head if head in heads else None

    def num_labels(self, head: str | None) -> int | None:
        """Return the size of its classifier, if that head is one."""
        if head is None or not head.endswith("classification"):
            return None
        name = renamed("head.weight", self.family.head_weights.get(head, {}))
        weight = self._whole.get(name or "")
        return len(weight) if weight is not None and weight.ndim == 2 else None

    @property
    def label_fields(self) -> Fields:
        with parse_errors(self.files.folder / ADAPTER_WEIGHTS, "an adapter"):
            return dict(json.loads(self._file[1].get(LABELS, "{}")))

    def unties(self, config: Any) -> list[str]:
        """Return the names of a tied head and embedding, unless the adapter treats them alike."""
        if not hasattr(config, "tie_embeddings") or head_of(self.family, config)[-3:] != "_lm":
            return []
        blank = jax.eval_shape(config.replace(tie_embeddings=True).init, jax.random.key(0))
        names = {id: x.name for x in tensors_of(self.family, config, blank, "") for id in x.ids}
        for leaf in (x for x in FlatModule(blank).variables() if len(x.ids) > 1):
            first, *others = tied = [names[id] for id in leaf.ids]
            for name in others:
                is_same = np.array_equal(self._whole.get(first), self._whole.get(name))  # type: ignore[arg-type]
                if self._updates.get(first) != self._updates.get(name) or not (
                    is_same or {first, name} <= self._updates.keys()
                ):
                    return tied
        return []

    def untie(self, config: Any, tensors: Record) -> None:
        """Give each of those its own copy among the base's tensors."""
        names = self.unties(config)
        held = next((tensors[name] for name in names if name in tensors), None)
        for name in names if held is not None else ():
            if name not in tensors:
                tensors[name] = np.array(held)

    def applied(self, model: M, config: Any, new_ids: Collection[str]) -> M:
        """Freeze the model and add the adapter. The weights of `new_ids` are not the base's."""
        model = model.no_grad()
        listed = tensors_of(self.family, config, model, "")
        tensors = {name: x for x in listed for name in (x.name, x.module_name)}
        whole = {k: x for k, x in self._whole.items() if k not in self.family._copies(config)}
        # Training on texts leaves the adapters of a vision tower, which is not run here, at zero.
        stacked = self._with_experts_stacked(tensors).items()
        updates = {name: x for name, x in stacked if name in tensors or x.up.any()}
        self._check_fits(tensors, [*whole.items(), *updates.items()])
        lacking = set(new_ids).difference(*(tensors[name].ids for name in whole))
        if lacking != set(new_ids):  # Or else the caller asked for a new classifier.
            self._check_has(listed, lacking)
        for id in lacking:
            model = model.require_grad(id)
        variables = {id: x.content for x in FlatModule(model).variables() for id in x.ids}
        changes: dict[int, Any] = {}
        for name, given in whole.items():
            for id, values in zip(tensors[name].ids, tensors[name].split(given), strict=True):
                old = variables[id]
                if name in updates:
                    self._check_is_base(name, values, old)
                    continue
                new = old.replace(array=jnp.array(values, old.array.dtype), frozen=False)
                is_copied = id not in new_ids and isinstance(old, Param) and is_float(old.array)
                changes[identity(old)] = TrainedCopy(old, new) if is_copied else new
        for name, update in updates.items():
            changes |= self._loras(tensors[name], update)
        return with_replaced(model, changes)

    def _with_experts_stacked(self, tensors: dict[str, Tensor]) -> dict[str, LowRank]:
        updates = dict(self._updates)
        for name in filter(is_per_expert, tensors):
            names = (name.replace("*", str(number)) for number in range(tensors[name].shape[0]))
            if not (parts := [updates.pop(x) for x in names if x in updates]):
                continue
            if len({(x.down.shape, x.up.shape, x.scale) for x in parts}) > 1:
                raise self._misfit(f"the experts of {name} differ in rank or alpha.")
            factors = np.stack([x.down for x in parts]), np.stack([x.up for x in parts])
            updates[name] = LowRank(*factors, parts[0].scale)
        return updates

    def _loras(self, tensor: Tensor, update: LowRank) -> dict[int, Lora]:
        """The parts of a fused layer share `lora_a`, so they go on training as in PEFT."""
        if not tensor.takes_lora:
            raise self._misfit(f"it adapts {tensor.name}, of no Linear layer or embedding.")
        dtype, loras = tensor.layers[0].weight.array.dtype, {}
        a = Param(jnp.array(update.down.mT, dtype))
        ups = np.split(update.up, np.cumsum(tensor.d_outputs)[:-1], -2)
        options = self.config.lora_dropout, self.config.use_rslora
        for layer, up in zip(tensor.layers, ups, strict=True):
            b = Param(jnp.array(up.mT, dtype))
            layout: Any = getattr(layer, "layout", "col")
            loras[identity(layer.weight)] = Lora(layer.weight, a, b, update.scale, layout, *options)
        return loras

    def _check_fits(self, tensors: dict[str, Tensor], given: list[tuple[str, Any]]) -> None:
        for name, values in given:
            if name not in tensors:
                raise self._misfit(f"it changes {name}, which the model lacks.")
            if values.shape != (shape := tensors[name].shape):
                advice = " If it was trained with added tokens, merge it with PEFT."
                raise self._misfit(
                    f"its {name} has the shape {values.shape}, but the model's has {shape}."
                    + advice * (values.shape[1:] == shape[1:] and len(shape) == 2)
                )

    def _check_has(self, tensors: list[Tensor], lacking: set[str]) -> None:
        for tensor in (x for x in tensors if not lacking.isdisjoint(x.ids)):
            raise self._misfit(
                f"neither has {tensor.name}, which would be random. In training, it belongs in "
                "modules_to_save."
            )

    def _check_is_base(self, name: str, values: Any, base: Param) -> None:
        """Either may have been rounded to 16 bits."""
        own = to_numpy(base.array).astype(np.float32)
        if not np.allclose(values.astype(np.float32), own, rtol=2**-7, atol=1e-6):
            raise self._misfit(f"it was trained on other values of {name}. Merge it with PEFT.")

    def _misfit(self, reason: str) -> InputError:
        return InputError(
            f"The adapter of {self.files.folder} does not fit its base model: {reason}"
        )
