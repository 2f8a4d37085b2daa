"""What each framework calls a module's arrays, and how it lays them out.

The type of the layer that holds an array decides, and never the array's name.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax import nn
from burnjax.core import Module
from burnjax.core.flatten import FlatModule, children
from burnjax.core.param import Variable
from burnjax.nn.transformer import in_norm_first_order

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.BatchNorm, nn.LayerNorm, nn.RmsNorm, nn.GroupNorm, nn.InstanceNorm)
_TWO_WAY = (nn.BiRnn, nn.BiLstm, nn.BiGru)
_PYTORCH_GATES = {
    nn.Rnn: ["gate"],
    nn.Lstm: ["input_gate", "forget_gate", "cell_gate", "output_gate"],
    nn.Gru: ["reset_gate", "update_gate", "new_gate"],
}
_FLAX_NORM_NAMES = {"gamma": "scale", "beta": "bias", "running_mean": "mean", "running_var": "var"}


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """One tensor of a file: some arrays, each flipped and transposed, joined along dim 0."""

    name: str
    ids: tuple[str, ...]  # Empty for a counter that only PyTorch has.
    part_shape: tuple[int, ...] = ()  # Of each array, once it is transposed.
    axes: tuple[int, ...] | None = None
    flipped: tuple[int, ...] = ()
    reshaped: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if len(self.ids) > 1:
            return (len(self.ids) * self.part_shape[0], *self.part_shape[1:])
        return self.reshaped or self.part_shape

    def join(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        if not self.ids:
            return np.zeros((), np.int64)
        parts = [np.flip(x, self.flipped).transpose(self.axes) if self.axes else x for x in arrays]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(self.shape)

    def split(self, tensor: NDArray[Any]) -> list[NDArray[Any]]:
        stacked = tensor.reshape(len(self.ids), *self.part_shape)
        parts = [stacked[at, ...] for at in range(len(self.ids))]
        if self.axes is None:
            return parts
        return [np.flip(x.transpose(np.argsort(self.axes)), self.flipped) for x in parts]


def _entry(
    name: str, id: str, variable: Variable, axes: Sequence[int] | None = None, **more: Any
) -> TensorSpec:
    shape = (
        variable.array.shape if axes is None else tuple(variable.array.shape[axis] for axis in axes)
    )
    return TensorSpec(name, (id,), shape, None if axes is None else tuple(axes), **more)


def _within(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


class _Burn:
    """`names` are those in the file being loaded, or None when saving."""

    def __init__(self, names: Collection[str] | None) -> None:
        self.names = names
        paths = (name.split(".") for name in names or ())
        self._prefixes = {".".join(path[: end + 1]) for path in paths for end in range(len(path))}

    def entries(self, value: Any, id: str = "", name: str = "") -> Iterator[TensorSpec]:
        renamed = self.part_names(value, name)
        for field, part in children(value):
            inner = _within(id, field)
            if isinstance(part, Variable):
                yield self.array(value, field, part, inner, name)
            else:
                yield from self.entries(part, inner, renamed.get(field, _within(name, field)))

    def array(self, owner: Any, field: Any, variable: Variable, id: str, prefix: str) -> TensorSpec:
        return _entry(_within(prefix, field), id, variable)

    def part_names(self, owner: Any, name: str) -> dict[Any, str]:
        return {}

    def has(self, name: str) -> bool:
        """Whether the file holds this name, or one below it. A file being saved holds any."""
        return self.names is None or name in self._prefixes

    def lacks(self, name: str) -> bool:
        return self.names is None or not self.has(name)


class _PyTorch(_Burn):
    def entries(self, value: Any, id: str = "", name: str = "") -> Iterator[TensorSpec]:
        if isinstance(value, nn.MultiHeadAttention) and self.has(_within(name, "in_proj_weight")):
            inputs = {_within(id, each): getattr(value, each) for each in ("query", "key", "value")}
            yield from self._fused(inputs, _within(name, "in_proj_{}"))
            yield from self.entries(value.output, _within(id, "output"), _within(name, "out_proj"))
        elif _is_recurrent(value) and self.has(_within(name, "weight_ih_l0")):
            yield from self._recurrent(value, id, name, "l0")
        elif self._is_a_stack(value, name):
            for depth, layer in enumerate(value):
                yield from self._recurrent(layer, _within(id, depth), name, f"l{depth}")
        else:
            yield from super().entries(value, id, name)
        if isinstance(value, nn.BatchNorm):
            yield TensorSpec(_within(name, "num_batches_tracked"), ())

    def array(self, owner: Any, field: Any, variable: Variable, id: str, prefix: str) -> TensorSpec:
        if isinstance(owner, nn.Linear) and field == "weight" and owner.layout == "row":
            return _entry(_within(prefix, field), id, variable, (1, 0))
        if isinstance(owner, (*_NORMS, nn.PRelu)) and self.lacks(_within(prefix, field)):
            field = {"gamma": "weight", "alpha": "weight", "beta": "bias"}.get(field, field)
        return super().array(owner, field, variable, id, prefix)

    def part_names(self, owner: Any, name: str) -> dict[Any, str]:
        if isinstance(owner, nn.Sequential) and self.lacks(_within(name, "layers")):
            return {"layers": name}
        if isinstance(owner, list | tuple):
            return self._closing_gaps(owner, name)
        if isinstance(owner, nn.PositionWiseFeedForward) and name.endswith(_IN_ITS_LAYER):
            layer = name.removesuffix(_IN_ITS_LAYER).rstrip(".")
            return {
                "linear_inner": _within(layer, "linear1"),
                "linear_outer": _within(layer, "linear2"),
            }
        is_layer = isinstance(owner, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        if not is_layer or not self.has(_within(name, "linear1")):
            return {}
        norms = [field for field, _ in children(owner) if field in ("norm_1", "norm_2", "norm_3")]
        norms = in_norm_first_order(norms) if owner.norm_first else norms
        theirs = {"mha": "self_attn", "cross_attn": "multihead_attn", "pwff": _IN_ITS_LAYER}
        theirs |= {field: f"norm{number}" for number, field in enumerate(norms, start=1)}
        return {field: _within(name, each) for field, each in theirs.items()}

    def _closing_gaps(self, parts: Sequence[Any], name: str) -> dict[Any, str]:
        """A `Sequential` also numbers its layers without weights, which our list may lack."""
        pattern = re.compile(re.escape(_within(name, "")) + r"(\d{1,9})\.")
        theirs = sorted({int(m[1]) for each in self.names or () if (m := pattern.match(each))})
        ours = [number for number, part in enumerate(parts) if FlatModule(part).variables()]
        if len(ours) != len(theirs):
            return {}
        return {number: _within(name, each) for number, each in zip(ours, theirs, strict=True)}

    def _is_a_stack(self, value: Any, name: str) -> bool:
        """PyTorch's recurrent layers can be several deep, where ours are a list."""
        is_list = isinstance(value, list | tuple) and all(map(_is_recurrent, value))
        return is_list and not self.lacks(_within(name, "weight_ih_l0"))

    def _recurrent(self, layer: Any, id: str, name: str, suffix: str) -> Iterator[TensorSpec]:
        if isinstance(layer, _TWO_WAY):
            yield from self._recurrent(layer.forward_, _within(id, "forward"), name, suffix)
            yield from self._recurrent(
                layer.reverse, _within(id, "reverse"), name, f"{suffix}_reverse"
            )
            return
        if isinstance(layer, nn.Gru) and not layer.reset_after:
            raise ValueError(
                f"PyTorch's GRU needs reset_after=True, but {id or 'this one'} lacks it."
            )
        gates = next(names for kind, names in _PYTORCH_GATES.items() if isinstance(layer, kind))
        for side, short in (("input_transform", "ih"), ("hidden_transform", "hh")):
            parts = {_within(id, f"{g}.{side}"): getattr(getattr(layer, g), side) for g in gates}
            yield from self._fused(parts, _within(name, f"{{}}_{short}_{suffix}"))

    def _fused(self, layers: dict[str, nn.Linear], template: str) -> Iterator[TensorSpec]:
        for field in ("weight", "bias"):
            parts = [
                self.array(layer, field, variable, f"{id}.{field}", "")
                for id, layer in layers.items()
                if (variable := getattr(layer, field)) is not None
            ]
            if (
                len(parts) not in (0, len(layers))
                or len({(x.part_shape, x.axes) for x in parts}) > 1
            ):
                raise ValueError(
                    f"PyTorch joins the {field} of {', '.join(layers)}, but they differ."
                )
            if parts:
                head, _, tail = template.rpartition("{}")
                ids = tuple(part.ids[0] for part in parts)
                yield dataclasses.replace(parts[0], name=head + field + tail, ids=ids)


# Stands for the feed-forward's name: PyTorch keeps its two layers directly in the Transformer's.
_IN_ITS_LAYER = "\0"


def _is_recurrent(value: Any) -> bool:
    return isinstance(value, (*_PYTORCH_GATES, *_TWO_WAY))


class _Flax(_Burn):
    def entries(self, value: Any, id: str = "", name: str = "") -> Iterator[TensorSpec]:
        if not isinstance(value, nn.MultiHeadAttention) or not self.has(_within(name, "out")):
            yield from super().entries(value, id, name)
            return
        for field, theirs in (("query",) * 2, ("key",) * 2, ("value",) * 2, ("output", "out")):
            for entry in self.entries(
                getattr(value, field), _within(id, field), _within(name, theirs)
            ):
                shape = list(entry.shape)
                if field != "output":  # Flax gives the heads a dim of their own.
                    shape[-1:] = value.n_heads, shape[-1] // value.n_heads
                elif len(shape) == 2:
                    shape[:1] = value.n_heads, shape[0] // value.n_heads
                yield dataclasses.replace(entry, reshaped=tuple(shape))

    def array(self, owner: Any, field: Any, variable: Variable, id: str, prefix: str) -> TensorSpec:
        kernel, spatial = _within(prefix, "kernel"), tuple(range(2, variable.array.ndim))
        if field == "weight" and isinstance(owner, nn.Linear):
            return _entry(kernel, id, variable, (1, 0) if owner.layout == "col" else None)
        if field == "weight" and isinstance(owner, _CONVS):
            return _entry(kernel, id, variable, (*spatial, 1, 0))
        if field == "weight" and isinstance(owner, _TRANSPOSED_CONVS):
            return _entry(kernel, id, variable, (*spatial, 0, 1), flipped=spatial)
        if isinstance(owner, _NORMS):
            field = _FLAX_NORM_NAMES.get(field, field)
        return super().array(
            owner, "embedding" if isinstance(owner, nn.Embedding) else field, variable, id, prefix
        )

    def part_names(self, owner: Any, name: str) -> dict[Any, str]:
        """Linen calls the items of a list `layers_0`, and NNX `layers.0`."""
        if not isinstance(owner, list | tuple):
            return {}
        joined = {number: f"{name}_{number}" for number in range(len(owner))}
        return {number: each for number, each in joined.items() if not self.lacks(each)}


LAYOUTS = {"burn": _Burn, "pytorch": _PyTorch, "flax": _Flax}


def entries_of(
    model: Module, layout: str, names: Collection[str] | None = None
) -> list[TensorSpec]:
    """List the tensors that this layout has for the model. A tie is there under each name.

    Where a framework has two ways to store a layer, the `names` in the file choose between them.
    """
    return list(LAYOUTS[layout](names).entries(model))
