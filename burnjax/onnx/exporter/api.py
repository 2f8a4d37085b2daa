"""`onnx.export`."""

import inspect
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx

from burnjax import nn
from burnjax._utils.files import move_with_companions, write_atomically
from burnjax.core import InputError, Module
from burnjax.core.devices import to_numpy
from burnjax.core.dtypes import describe
from burnjax.core.flatten import FlatModule
from burnjax.onnx.exporter import rules  # noqa: F401
from burnjax.onnx.exporter.builder import Value, names_read
from burnjax.onnx.exporter.converter import Converter

FreeDims = Mapping[int, str]

_MAX_INLINE_BYTES = 2**31 - 2**27  # A protobuf holds 2 GiB, with the nodes.


def export(
    model: Module,
    path: str | os.PathLike[str],
    *example_inputs: Any,
    dynamic: FreeDims | Sequence[FreeDims] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a module, in eval mode, as an ONNX file whose weights are named by their ids.

    Args:
        model: Any module of burnjax ops and everyday `jax.numpy`. LoRA's adapters are merged, and
            quantized weights become floats.
        path: The file. Weights of over 2 GB go beside it, in `PATH.data`.
        example_inputs: Arrays, which give each input's shape and dtype. Inputs take the names of
            the parameters of `forward`.
        dynamic: The dims that stay free in each input that has them, such as
            `{0: "batch", 1: "length"}`, or a list with such a dict for each input. By default,
            `{0: "batch"}`. PyTorch's `dynamic_axes`.
        kwargs: Arguments by name. Arrays become further inputs, and other values are fixed.
        metadata: Texts for the file's `metadata_props`.

    Raises:
        InputError: If the model has an op that ONNX lacks, or needs a free dim to be fixed.
    """
    if not isinstance(model, Module):
        raise TypeError(f"export got a {type(model).__name__}, but expected a Module first.")
    arrays = {name: x for name, x in (kwargs or {}).items() if hasattr(x, "shape")}
    fixed = {name: x for name, x in (kwargs or {}).items() if name not in arrays}
    names = [*_parameter_names(model, len(example_inputs)), *arrays]
    inputs = _declared_inputs(names, [*example_inputs, *arrays.values()], dynamic)

    def call(model: Module, *xs: Any) -> Any:
        count = len(example_inputs)
        return model(*xs[:count], **dict(zip(arrays, xs[count:], strict=True)), **fixed)

    proto = _model_proto(call, nn.remove_parametrizations(model).valid(), inputs)
    onnx.helper.set_model_props(proto, dict(metadata or {}))
    _save(proto, Path(path))


def _parameter_names(model: Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *(f"input_{at}" for at in range(len(names), count))]


def _declared_inputs(
    names: list[str], examples: list[Any], dynamic: FreeDims | Sequence[FreeDims] | None
) -> list[Value]:
    if not examples or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in examples):
        raise TypeError(
            f"export got the example inputs ({', '.join(map(describe, examples)):.80}), but "
            "expected one array or more. Pass other arguments in kwargs."
        )
    dynamic = {0: "batch"} if dynamic is None else dynamic
    each = [dynamic] * len(names) if isinstance(dynamic, Mapping) else list(dynamic)
    if len(each) != len(names) or not all(
        isinstance(dims, Mapping)
        and all(isinstance(dim, int) and str(name).isidentifier() for dim, name in dims.items())
        for dims in each
    ):
        raise ValueError(
            f"export got dynamic={dynamic!r}, but expected a dict like {{0: 'batch'}}, or a list "
            f"of one for each of {names}."
        )
    scope, inputs = jax.export.SymbolicScope(), []
    sizes: dict[str, int] = {}
    for name, x, dims in zip(names, examples, each, strict=True):
        shape = list(x.shape)
        for dim, symbol in dims.items():
            if -len(shape) <= dim < len(shape):
                if sizes.setdefault(symbol, x.shape[dim]) != x.shape[dim]:
                    raise ValueError(
                        f"export got {x.shape[dim]} for the dim {symbol!r} of {name}, but "
                        f"{sizes[symbol]} before. Give dynamic a dict for each input."
                    )
                (shape[dim],) = jax.export.symbolic_shape(symbol, scope=scope)
        inputs.append(Value(name, jax.ShapeDtypeStruct(tuple(shape), x.dtype)))
    return inputs


def _model_proto(call: Callable[..., Any], model: Module, inputs: list[Value]) -> onnx.ModelProto:
    g, flat = Converter(), FlatModule(model)
    for x in reversed(inputs):
        free = ((dim, size) for dim, size in enumerate(x.shape) if not isinstance(size, int))
        g.shared.symbols.update({str(size): (x, dim) for dim, size in free})
    # JAX computes in 32 bits, while runtimes' users pass tokens as int64.
    narrowed = [_narrowed(g, x) for x in inputs]
    ids, weights = [leaf.id for leaf in flat.leaves], []
    for leaf in flat.leaves:
        name = f"model.{leaf.id}" if leaf.id in [x.name for x in inputs] else leaf.id
        g.shared.initializers[name] = to_numpy(leaf.array)
        weights.append(g.typed(Value(name), leaf.array.shape, leaf.array.dtype))

    def function(*arrays: Any) -> Any:
        return call(flat.with_arrays(dict(zip(ids, arrays, strict=False))), *arrays[len(ids) :])

    try:
        jaxpr, result = g.tracing.trace(function, *(x.aval for x in (*weights, *narrowed)))
    except Exception as error:
        if free_dims := ", ".join(g.shared.symbols):
            error.add_note(
                f"export left {free_dims} free. Where the model needs a fixed size, leave that dim "
                "out of `dynamic`."
            )
        raise
    outputs = dict(zip(_output_names(result), g.convert(jaxpr, *weights, *narrowed), strict=True))
    if not outputs or not outputs.keys().isdisjoint([*ids, *(x.name for x in inputs)]):
        raise InputError(f"export needs outputs, named unlike the inputs, but got {[*outputs]}.")
    opsets = [onnx.helper.make_opsetid("", g.shared.opset)]
    proto = onnx.helper.make_model_gen_version(
        g.graph(type(model).__name__, inputs, outputs),
        opset_imports=opsets,
        producer_name="burnjax",
    )
    used = set().union(*map(names_read, proto.graph.node))
    for name, values in g.shared.initializers.items():
        if name in used:
            proto.graph.initializer.add().CopyFrom(
                onnx.numpy_helper.from_array(np.asarray(values), name)
            )
    return proto


def _narrowed(g: Converter, x: Value) -> Value:
    """An integer that does not fit saturates. Wrapped, it might pass for a valid index."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if dtype == x.dtype or dtype.kind not in "iu":
        return g.typed(g.cast(x, dtype), x.shape, dtype)
    limits = np.iinfo(dtype)
    return g.inline(lambda x: x.clip(limits.min, limits.max).astype(dtype), x)[0]


def _output_names(result: Any) -> list[str]:
    paths = (
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(result)
    )
    return [f"output.{path}" if path else "output" for path in paths]


def _save(proto: onnx.ModelProto, path: Path) -> None:
    if sum(x.ByteSize() for x in proto.graph.initializer) <= _MAX_INLINE_BYTES:
        write_atomically(path, proto.SerializeToString())
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        file, data = Path(folder, path.name), f"{path.name}.data"
        onnx.save(proto, file, "protobuf", save_as_external_data=True, location=data)
        move_with_companions(file, path)
