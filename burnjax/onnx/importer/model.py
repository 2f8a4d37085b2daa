"""`onnx.load`, and the Module that it returns."""

import dataclasses
import hashlib
import os
import pickle
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from burnjax import nn
from burnjax.core import InputError, Module
from burnjax.core.dtypes import ENABLE_X64, as_array, convert, describe, is_float
from burnjax.onnx.importer.graph import Graph, parse_graph
from burnjax.onnx.importer.interpreter import run_graph
from burnjax.onnx.importer.reading import read_external_data, read_model
from burnjax.onnx.importer.registry import numpy_dtype, to_jax
from burnjax.onnx.importer.weights import take_weights
from burnjax.ops._internal import allow_promotion


@dataclasses.dataclass(frozen=True)
class _Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # A free dim is its name.
    needs_doubles: bool  # Whether it is a double that the graph does not round at once.

    def checked(self, value: Any, has_x64: bool) -> jax.Array:
        what = f"The input {self.name!r}"
        x, dtype = as_array(value, what), self.dtype
        if self.needs_doubles and isinstance(value, jax.Array) and not has_x64 and x.dtype != dtype:
            raise InputError(
                f"{what} is {describe(x)}, but the ONNX file computes on it as {self}, and JAX has "
                f"rounded it. Pass a NumPy array outside jit, or {ENABLE_X64}."
            )
        fits = self.shape is None or (
            x.ndim == len(self.shape)
            and all(isinstance(a, str) or a == b for a, b in zip(self.shape, x.shape, strict=True))
        )
        if not fits or is_float(x) != is_float(self):
            raise InputError(f"{what} is {describe(x)}, but the ONNX file declares {self}.")
        if not isinstance(x, jax.core.Tracer) and not jnp.can_cast(x.dtype, dtype):
            return jnp.asarray(convert(np.asarray(x), dtype, what, f"The file declares {self}."))
        return x.astype(dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, ['...'] if self.shape is None else self.shape))}]"


@dataclasses.dataclass(frozen=True, repr=False)
class _Program:
    """All of a model but its weights. jit compares it by its digest."""

    graph: Graph = dataclasses.field(compare=False)
    inputs: tuple[_Input, ...] = dataclasses.field(compare=False)
    names: dict[str, str] = dataclasses.field(compare=False)  # The graph's name for each weight.
    digest: str

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name}: {x}" for x in self.inputs)
        return f"({inputs}) -> {', '.join(self.graph.outputs)}"


class OnnxModel(Module):
    """An ONNX graph with its weights."""

    weights: dict[str, Any]
    program: _Program

    def forward(self, *inputs: Any, **named: Any) -> Any:
        specs = self.program.inputs
        if len(inputs) > len(specs) or named.keys() != {x.name for x in specs[len(inputs) :]}:
            raise TypeError(
                f"The ONNX model got {len(inputs)} inputs by position and {sorted(named)} by name, "
                f"but expected {self.program!r}."
            )
        given = (*inputs, *(named[x.name] for x in specs[len(inputs) :]))
        weights = {
            self.program.names[key]: x if isinstance(x, nn.Linear) else x.value
            for key, x in self.weights.items()
        }
        has_x64 = jax.config.jax_enable_x64
        with allow_promotion(), jax.enable_x64(True):  # Every value has the file's own dtype.
            arrays = [spec.checked(x, has_x64) for spec, x in zip(specs, given, strict=True)]
            outputs = tuple(
                to_jax(x, "An output") for x in run_graph(self.program.graph, weights, *arrays)
            )
        return outputs[0] if len(outputs) == 1 else outputs


def load(path: str | os.PathLike[str]) -> Module:
    """Import an ONNX file as a Module, which jits, trains, takes LoRA and saves like any other.

    Call it as `model(*inputs)` or `model(**inputs)`. Several outputs come as a tuple. Its float
    initializers are Params, but for scalars, masks and those that decide a shape.

    Args:
        path: The `.onnx` file. External data is read only from its folder.

    Raises:
        InputError: If the file is damaged, or has an op, an attribute or a dtype that is not
            supported. A data-dependent shape raises when the model is traced.
    """
    try:
        model, opset = read_model(Path(path))
        read_external_data(model, Path(path).parent)
        graph = parse_graph(model.graph, opset)
        inputs = tuple(_declared(x, graph) for x in model.graph.input if x.name in graph.inputs)
        del model  # Its copy of the weights.
        weights, names = take_weights(graph)
    except InputError as error:
        raise InputError(f"Cannot import {path}: {error}") from None
    digest = hashlib.sha256(pickle.dumps((graph, inputs, names))).hexdigest()
    return OnnxModel(weights, _Program(graph, inputs, names, digest))


def _declared(proto: onnx.ValueInfoProto, graph: Graph) -> _Input:
    if (kind := proto.type.WhichOneof("value")) != "tensor_type":
        raise InputError(f"its input {proto.name!r} has a {kind}, but only tensors are supported.")
    tensor = proto.type.tensor_type
    shape = tuple(x.dim_value if x.dim_value > 0 else x.dim_param or "?" for x in tensor.shape.dim)
    dtype = numpy_dtype(tensor.elem_type)
    needs_doubles = dtype == np.float64 and not graph.rounds_at_once(proto.name)
    return _Input(proto.name, dtype, shape if tensor.HasField("shape") else None, needs_doubles)
