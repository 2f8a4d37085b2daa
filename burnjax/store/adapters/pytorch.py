"""PyTorch's layout: transposed Linear weights, and fused attention and recurrent weights."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from burnjax import nn
from burnjax.core.flatten import FlatModule, children
from burnjax.core.param import Variable
from burnjax.nn._internal import in_norm_first_order
from burnjax.store.adapters.burn import NORMS, BurnAdapter
from burnjax.store.adapters.tensor_spec import TensorSpec, dotted, spec_of

_BIDIRECTIONAL = (nn.BiRnn, nn.BiLstm, nn.BiGru)
_TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_GATES = {
    nn.Rnn: ["gate"],
    nn.Lstm: ["input_gate", "forget_gate", "cell_gate", "output_gate"],
    nn.Gru: ["reset_gate", "update_gate", "new_gate"],
}


class PyTorchAdapter(BurnAdapter):
    def specs(self, value: Any, id: str = "", name: str = "") -> Iterator[TensorSpec]:
        if isinstance(value, nn.MultiHeadAttention) and self.has(dotted(name, "in_proj_weight")):
            inputs = {dotted(id, each): getattr(value, each) for each in ("query", "key", "value")}
            yield from self._fused(inputs, dotted(name, "in_proj_{}"))
            yield from self.specs(value.output, dotted(id, "output"), dotted(name, "out_proj"))
        elif _is_recurrent(value) and self.has(dotted(name, "weight_ih_l0")):
            yield from self._recurrent(value, id, name, "l0")
        elif self._is_stacked_rnn(value, name):
            for depth, layer in enumerate(value):
                yield from self._recurrent(layer, dotted(id, depth), name, f"l{depth}")
        else:
            yield from super().specs(value, id, name)
        if isinstance(value, nn.BatchNorm):
            yield TensorSpec(dotted(name, "num_batches_tracked"), ())

    def variable_spec(
        self, owner: Any, field: Any, variable: Variable, id: str, prefix: str
    ) -> TensorSpec:
        if isinstance(owner, nn.Linear) and field == "weight" and owner.layout == "row":
            return spec_of(dotted(prefix, field), id, variable, (1, 0))
        if isinstance(owner, (*NORMS, nn.PRelu)) and self.lacks(dotted(prefix, field)):
            field = {"gamma": "weight", "alpha": "weight", "beta": "bias"}.get(field, field)
        return super().variable_spec(owner, field, variable, id, prefix)

    def children(self, owner: Any) -> list[tuple[Any, Any]]:
        """A Transformer layer holds the feed-forward block's Linears itself."""
        if not isinstance(owner, _TRANSFORMER_LAYERS):
            return children(owner)
        inlined = []
        for field, child in children(owner):
            if field == "pwff" and isinstance(child, nn.PositionWiseFeedForward):
                inlined += [(f"pwff.{inner}", each) for inner, each in children(child)]
            else:
                inlined.append((field, child))
        return inlined

    def child_names(self, owner: Any, name: str) -> dict[Any, str]:
        if isinstance(owner, nn.Sequential) and self.lacks(dotted(name, "layers")):
            return {"layers": name}
        if isinstance(owner, list | tuple):
            return self._names_with_gaps(owner, name)
        if not isinstance(owner, _TRANSFORMER_LAYERS) or not self.has(dotted(name, "linear1")):
            return {}
        norms = [field for field, _ in children(owner) if field in ("norm_1", "norm_2", "norm_3")]
        norms = in_norm_first_order(norms) if owner.norm_first else norms
        theirs = {"mha": "self_attn", "cross_attn": "multihead_attn"}
        theirs |= {"pwff.linear_inner": "linear1", "pwff.linear_outer": "linear2"}
        theirs |= {field: f"norm{number}" for number, field in enumerate(norms, start=1)}
        return {field: dotted(name, each) for field, each in theirs.items()}

    def _names_with_gaps(self, parts: Sequence[Any], name: str) -> dict[Any, str]:
        """A `Sequential` also numbers its layers without weights, which our list may lack."""
        pattern = re.compile(re.escape(dotted(name, "")) + r"(\d{1,9})\.")
        theirs = sorted({int(m[1]) for each in self.names or () if (m := pattern.match(each))})
        ours = [number for number, part in enumerate(parts) if FlatModule(part).variables()]
        if len(ours) != len(theirs):
            return {}
        return {number: dotted(name, each) for number, each in zip(ours, theirs, strict=True)}

    def _is_stacked_rnn(self, value: Any, name: str) -> bool:
        """PyTorch's recurrent layers can be several deep, where ours are a list."""
        is_list = isinstance(value, list | tuple) and all(map(_is_recurrent, value))
        return is_list and not self.lacks(dotted(name, "weight_ih_l0"))

    def _recurrent(self, layer: Any, id: str, name: str, suffix: str) -> Iterator[TensorSpec]:
        if isinstance(layer, _BIDIRECTIONAL):
            yield from self._recurrent(layer.forward_, dotted(id, "forward"), name, suffix)
            yield from self._recurrent(
                layer.reverse, dotted(id, "reverse"), name, f"{suffix}_reverse"
            )
            return
        if isinstance(layer, nn.Gru) and not layer.reset_after:
            raise ValueError(
                f"PyTorch's GRU needs reset_after=True, but {id or 'this one'} lacks it."
            )
        gates = next(names for kind, names in _GATES.items() if isinstance(layer, kind))
        for side, short in (("input_transform", "ih"), ("hidden_transform", "hh")):
            parts = {dotted(id, f"{g}.{side}"): getattr(getattr(layer, g), side) for g in gates}
            yield from self._fused(parts, dotted(name, f"{{}}_{short}_{suffix}"))

    def _fused(self, layers: dict[str, nn.Linear], template: str) -> Iterator[TensorSpec]:
        """Concatenate the weights, and the biases, of attention's QKV or of a cell's gates."""
        for field in ("weight", "bias"):
            parts = [
                self.variable_spec(layer, field, variable, f"{id}.{field}", "")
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
                dim = len(parts[0].part_shape) - (2 if field == "weight" else 1)
                yield dataclasses.replace(parts[0], name=head + field + tail, ids=ids, dim=dim)


def _is_recurrent(value: Any) -> bool:
    return isinstance(value, (*_GATES, *_BIDIRECTIONAL))
