"""How a model's arrays are split over a mesh: by its modules' `tp_plan`s, and by FSDP."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from jax.sharding import PartitionSpec

from burnjax.core import Module, Param, named_modules
from burnjax.core.errors import suggest
from burnjax.core.flatten import FlatModule
from burnjax.core.sharding import FSDP_AXIS, TENSOR_AXIS, trimmed_spec
from burnjax.nn.embedding import Embedding
from burnjax.nn.linear import Linear
from burnjax.nn.parametrization import Parametrization

_STYLES = ("colwise", "rowwise", "replicate")


def partition_specs(model: Module, mesh: Mapping[str, int]) -> dict[str, PartitionSpec]:
    """Return how each of the model's arrays is split over a mesh of these sizes, by id.

    The tensor axis splits the layers that a module names in its class attribute `tp_plan`. That
    maps globs over the paths of its Linears and embeddings to `"colwise"`, which splits the
    outputs, `"rowwise"`, which splits the inputs or the vocabulary, or `"replicate"`. An outer
    module's plan outranks an inner one's. The FSDP axis then splits each array's largest other dim.
    A dim that an axis does not divide stays whole.

    >>> mlp = nn.GatedMlpConfig(4, 8).init(key)
    >>> mlp.tp_plan["down"], [*nn.partition_specs(mlp, {"fsdp": 2, "tensor": 2})["down.weight"]]
    ('rowwise', ['fsdp', 'tensor'])
    """
    dims: dict[int, int] = {}
    for layer, style in _planned_layers(model) if mesh.get(TENSOR_AXIS, 1) > 1 else ():
        if style != "replicate":
            inputs_first = isinstance(layer, Embedding) or layer.layout == "row"
            _note(layer.weight, -1 if inputs_first == (style == "colwise") else -2, dims)
        if style == "colwise":
            _note(getattr(layer, "bias", None), -1, dims)
    leaves = FlatModule(model).leaves
    return {x.id: partition_spec(x.array.shape, mesh, dims.get(id(x.content))) for x in leaves}


def partition_spec(
    shape: tuple[int, ...], mesh: Mapping[str, int], tensor_dim: int | None = None
) -> PartitionSpec:
    entries: list[str | None] = [None] * len(shape)

    def splits(axis: str, dim: int) -> bool:
        size = mesh.get(axis, 1)
        return size > 1 and all(shape) and shape[dim] % size == 0 and entries[dim] is None

    if tensor_dim is not None and splits(TENSOR_AXIS, tensor_dim):
        entries[tensor_dim] = TENSOR_AXIS
    if dims := [dim for dim in range(len(shape)) if splits(FSDP_AXIS, dim)]:
        entries[max(dims, key=shape.__getitem__)] = FSDP_AXIS
    return trimmed_spec(entries)


def _note(weight: Any, dim: int, dims: dict[int, int]) -> None:
    if isinstance(weight, Param):
        dims.setdefault(id(weight), dim)
    elif isinstance(weight, Parametrization):
        for part, its_dim in weight._split_along(dim):
            _note(part, its_dim, dims)


def _planned_layers(model: Module) -> Iterator[tuple[Any, str]]:
    seen = set()
    for path, owner in named_modules(model).items():
        if not (plan := getattr(owner, "tp_plan", None)):
            continue
        layers = {
            k: x for k, x in named_modules(owner).items() if isinstance(x, Linear | Embedding)
        }
        for pattern, style in plan.items():
            names = [name for name in layers if fnmatchcase(name, pattern)]
            _check_entry(owner, pattern, style, [] if names else list(layers))
            for name in names:
                if (whole := f"{path}.{name}".strip(".")) not in seen:
                    seen.add(whole)
                    yield layers[name], style


def _check_entry(owner: Module, pattern: str, style: str, unmatched: list[str]) -> None:
    name = type(owner).__name__
    if style not in _STYLES:
        raise ValueError(f"The tp_plan of {name} has {style!r}. {suggest(style, _STYLES)}")
    # A ready layer's plan may name a part that it lacks, or that a user has replaced.
    plans = (vars(x).get("tp_plan", ()) for x in type(owner).__mro__ if _is_ours(x))
    if unmatched and not any(pattern in plan for plan in plans):
        raise ValueError(
            f"The tp_plan of {name} has {pattern!r}, which matches none of its Linears and "
            f"embeddings. {suggest(pattern, unmatched)}"
        )


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("burnjax.")
