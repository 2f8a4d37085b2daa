"""A pretrained model's file of weights: its names, and how it fills a model."""

import dataclasses
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from burnjax import train
from burnjax.core import InputError, Module, Param
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule
from burnjax.core.memory_maps import release_pages
from burnjax.core.records import Record
from burnjax.models.family import Family, Fields, head_of, renamed
from burnjax.models.tensor_parts import as_in_model
from burnjax.store._internal import TensorSpec, filled, plan_with, read_file, tensor_specs

_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_COMPARED_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors, without what differs between files of one model: the prefix, and older names."""

    family: Family
    fields: Fields  # The config.json beside them, for messages.
    path: Path
    tensors: Record
    prefixed: frozenset[str]
    prefix: str  # That of those tensors in the file.

    @classmethod
    def read(cls, family: Family, fields: Fields, path: Path) -> Self:
        tensors, prefixed, stored = {}, set(), read_file(path).tensors
        prefixes = sorted((family.prefix, *family._other_prefixes), key=len, reverse=True)
        prefix = next((x for x in prefixes if any(name.startswith(x) for name in stored)), "")
        for name, tensor in stored.items():
            for old, new in {**_OLD_NORM_NAMES, **family._renames}.items():
                name = name.replace(old, new)
            short = name.removeprefix(prefix)
            tensors[short] = tensor.T if is_transposed(family, name) else tensor
            prefixed |= {short} - {name}
        return cls(family, fields, path, tensors, frozenset(prefixed), prefix)

    @property
    def dtype(self) -> str | None:
        """That of the largest tensor of floats."""
        floats = [x for x in self.tensors.values() if is_float(x)]
        return max(floats, key=np.size).dtype.name if floats else None

    def named(self, config: Any, id: str) -> Any:
        """Return the tensor for one of the model's weights, or None."""
        return self.tensors.get(_name_in_file(self.family, config, id, "") or "")

    def fitted(self, config: Any) -> Any:
        """Untie a head that the file holds with values of its own, as transformers does."""
        if getattr(config, "tie_embeddings", False) and head_of(self.family, config)[-3:] == "_lm":
            head = self.named(config, "head.weight")
            self.family._resolve_copies(config, self.tensors)
            tables = (self.named(config, f"embedding{x}.weight") for x in ("", ".token"))
            table = next((x for x in tables if x is not None), None)
            if head is not None and table is not None and not _are_equal(head, table):
                return config.replace(tie_embeddings=False)
        return config

    def into_model(
        self, config: Any, dtype: DTypeLike | None, key: Array | None, mesh: Mesh | None
    ) -> tuple[Module, Record, list[str]]:
        """Use up the tensors. With a `key`, the head is new, and so is a pooler that they lack.

        Returns:
            The model, the tensors that it does not use, and the ids of the new weights.
        """
        family, tensors = self.family, self.tensors
        self._check_layers(config, is_exact=False)
        model = self._blank(config, dtype)
        model = model if mesh is None else train.shard(model, mesh)
        specs = file_specs(family, config, model, prefix="")
        family._resolve_copies(config, tensors)
        try:
            specs = as_in_model(specs, tensors)
        except InputError as error:
            raise self._misfit(f"{error}{self._suspects(set())}") from None
        unused = self._pop_unused({spec.name for spec in specs})
        new = [
            id
            for spec in (specs if key is not None else ())
            for id in spec.ids
            if id.startswith("head.")
            or (id.startswith(("pooler.", "transform.")) and spec.name not in tensors)
        ]
        shapes = {name: x.shape for name, x in tensors.items()}
        plan = plan_with(model, specs, shapes, "pytorch", new)
        if plan.report.problems:
            self._check_layers(config, is_exact=True)
            wrong = [x for x in specs if {*x.ids} & {*plan.report.wrong_shape}]
            sizes = {size for x in wrong for size in {*x.shape} - {*shapes.get(x.name, x.shape)}}
            raise self._misfit(f"{plan.report}{self._suspects(sizes) if wrong else ''}")
        try:
            model = filled(model, plan, tensors)
        except InputError as error:
            raise self._misfit(str(error)) from None
        return (_with_drawn(model, config, new, key) if new else model), unused, new

    def _pop_unused(self, used: set[str]) -> Record:
        """A tied weight's copy is dropped, since training would leave it behind."""
        family, tensors = self.family, self.tensors
        ignored = (*family.ignored, *family._towers)
        names = [x for x in tensors if x not in used and matches(x, ignored)]
        unused = {name: tensors.pop(name) for name in names}
        return {
            self.prefix * (name in self.prefixed) + name: np.array(
                x.T if is_transposed(family, name) else x
            )
            for name, x in unused.items()
            if matches(name, family._towers)
            or not (
                matches(name, family._buffers)
                or (x.ndim == 2 and any(_are_equal(x, y) for y in tensors.values()))
            )
        }

    def _blank(self, config: Any, dtype: DTypeLike | None) -> Module:
        """Return the model with shapes in the place of weights."""
        flat = FlatModule(jax.eval_shape(config.init, jax.random.key(0)))
        dtype = jax.dtypes.canonicalize_dtype(dtype or jnp.float32)
        wide = self.family._float32_weights if dtype == jnp.float16 else ()
        weights = [
            x for x in flat.variables(Param) if is_float(x.array) and not matches(x.id, wide)
        ]
        model: Module = flat.with_arrays({x.id: x.array.update(dtype=dtype) for x in weights})
        return model

    def _check_layers(self, config: Any, is_exact: bool) -> None:
        """This comes before the model is built, which takes time for each layer."""
        stems = {x.partition("{}")[0] for x in self.family.weight_map(config).values() if "{}" in x}
        for option, part in self.family._layer_counts.items():
            pattern = "|".join(re.escape(stem) for stem in stems if stem.startswith(part))
            numbers = (re.match(rf"(?:{pattern})(\d+)\.", name) for name in self.tensors)
            found, stated = len({x[1] for x in numbers if x}), getattr(config, option, None)
            if pattern and isinstance(stated, int) and (stated > found, stated != found)[is_exact]:
                name = self.family._field_name(option, self.fields)
                raise self._misfit(f"{name} is {stated}, but the file has {found} such layers.")

    def _suspects(self, wrong_sizes: set[int]) -> str:
        """Name the fields that state one of these sizes, or else all that state any."""
        sizes = {k: x for k, x in self.fields.items() if type(x) is int and "token" not in k}
        if labels := self.fields.get("id2label"):
            sizes["id2label"] = len(labels)
        named = {name: x for name, x in sizes.items() if x in wrong_sizes} or sizes
        return "\nCheck " + ", ".join(f"{name} ({x})" for name, x in named.items()) + "."

    def _misfit(self, reason: str) -> InputError:
        return InputError(f"{self.path} does not fit its config.json: {reason}")


def _are_equal(a: Any, b: Any) -> bool:
    """A part at a time, since both may be views of a file."""
    if a.shape != b.shape:
        return False
    count = 1 + a.nbytes // _COMPARED_BYTES
    for parts in zip(np.array_split(a, count), np.array_split(b, count), strict=True):
        release_pages()
        if not np.array_equal(*parts):
            return False
    return True


def _with_drawn(model: Module, config: Any, ids: list[str], key: Any) -> Module:
    like = model.params()

    @jax.jit  # So that the other weights are never drawn.
    def draw(key: Array) -> dict[str, Array]:
        params = config.init(key).params()
        return {id: params[id].astype(like[id].dtype) for id in ids}

    return FlatModule(model).with_arrays(draw(key))


def file_specs(family: Family, config: Any, model: Module, prefix: str) -> list[TensorSpec]:
    """List the model's tensors under the file's names, which may be shared or hold a `*`."""
    specs = []
    for spec in tensor_specs(model, "pytorch"):
        if (name := _name_in_file(family, config, spec.name, prefix)) is None:
            raise ValueError(f"The weight map of {family.model_type} lacks {spec.name!r}.")
        specs.append(dataclasses.replace(spec, name=name))
    return specs


def _name_in_file(family: Family, config: Any, name: str, prefix: str) -> str | None:
    if in_head := renamed(name, family.head_weights.get(head_of(family, config), {})):
        return in_head
    in_base = renamed(name, family.weight_map(config))
    return in_base and prefix + in_base


def is_transposed(family: Family, name: str) -> bool:
    return matches(name.removeprefix(family.prefix), family.transposed)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
