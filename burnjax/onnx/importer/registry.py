"""The table from an ONNX op to its function, whose signature says all that it accepts.

Inputs are positional, and attributes are keywords. A `Literal` lists the values of an attribute.
An input's annotation says what the function gets:

- `Array`: a JAX array.
- `Tensor`: a NumPy array if all are, which keeps shape arithmetic static under jit.
- `Static`: a NumPy array, because it decides a shape.
- `Any`: the value as it is.
"""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from numpy.typing import NDArray

from burnjax import nn
from burnjax.core import InputError
from burnjax.core.dtypes import as_array

F = TypeVar("F", bound=Callable[..., Any])

Tensor: TypeAlias = Annotated[Any, "tensor"]
Static: TypeAlias = Annotated[NDArray[Any], "static"]
Matrix: TypeAlias = Annotated[jax.Array | nn.Linear, "matrix"]  # A layer, if it is a weight.
Flag: TypeAlias = Literal[0, 1]
Ints: TypeAlias = tuple[int, ...]

_DTYPES = "BOOL FLOAT16 BFLOAT16 FLOAT DOUBLE INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"


@dataclasses.dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    signature: inspect.Signature
    kinds: tuple[str, ...]  # Of the inputs. The last stands for any further ones.
    is_foldable: bool

    def kind(self, position: int) -> str:
        return self.kinds[min(position, len(self.kinds) - 1)]


OPS: dict[str, Op] = {}


def op(name: str, is_foldable: bool = True) -> Callable[[F], F]:
    """Enter a function in the table. One that is foldable runs at trace time on constants."""

    def register(function: F) -> F:
        signature = inspect.signature(function)
        inputs = [x for x in signature.parameters.values() if x.kind != x.KEYWORD_ONLY]
        kinds = tuple(_kind(x.annotation) for x in inputs)
        OPS[name] = Op(function, signature, kinds, is_foldable)
        return function

    return register


def _kind(annotation: Any) -> str:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return "any" if annotation is Any else getattr(annotation, "__metadata__", ["array"])[0]


def namespace(*values: Tensor) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in values) else np


def arg_extreme(method: str, x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    """`argmax` or `argmin`. JAX cannot lower one of 64 bits into a program without such types."""
    if isinstance(x, jax.Array):
        found = getattr(jax.lax, method)(x, axis % x.ndim, np.int32).astype(np.int64)
        return jnp.expand_dims(found, axis) if keepdims else found
    return getattr(x, method)(axis, keepdims=keepdims)


def ints(values: Static) -> Ints:
    return tuple(values.reshape(-1).tolist())


def to_jax(value: Tensor, what: str = "A constant of the graph") -> jax.Array:
    if isinstance(value, np.ndarray) and 0 in value.strides and value.size > 1:
        # A constant that was only broadcast stays small in the compiled program.
        core = value[tuple(slice(None if stride else 1) for stride in value.strides)]
        return jnp.broadcast_to(as_array(core, what), value.shape)
    return as_array(value, what)


def numpy_dtype(code: int) -> np.dtype[Any]:
    name = {number: name for name, number in onnx.TensorProto.DataType.items()}.get(code, code)
    if name not in _DTYPES.split():
        raise InputError(f"the dtype {name} is not supported, but only {_DTYPES}.")
    dtype: np.dtype[Any] = onnx.helper.tensor_dtype_to_np_dtype(code)
    return dtype
