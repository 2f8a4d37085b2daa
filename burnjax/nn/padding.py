"""The types of the window options that convolutions and pools share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from burnjax.ops._internal import Padding, PerDim, parse_windows


def for_each_of(dims: int) -> BeforeValidator:
    """Let one number stand for every dim."""
    return BeforeValidator(lambda value: (value,) * dims if type(value) in (int, float) else value)


def _explain_padding(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            f"got {value!r}, but expected one int, or one entry a spatial dim, each an int or a "
            "(before, after) pair. None may be negative. Convolutions and pools also take "
            "'valid' and 'same'."
        ) from None


def _bare_pair(value: Any) -> Any:
    """With one dim, two numbers can only mean `(before, after)`."""
    return (value,) if isinstance(value, tuple) and len(value) == 2 else value


Pair = Annotated[tuple[PositiveInt, PositiveInt], for_each_of(2)]
Triple = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], for_each_of(3)]
NonNegativePair = Annotated[tuple[NonNegativeInt, NonNegativeInt], for_each_of(2)]
NonNegativeTriple = Annotated[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], for_each_of(3)]

_Named = Literal["valid", "same"]
_Sides = NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt]
_ExplicitPadding1d = NonNegativeInt | tuple[_Sides]
_ExplicitPadding2d = NonNegativeInt | tuple[_Sides, _Sides]
_ExplicitPadding3d = NonNegativeInt | tuple[_Sides, _Sides, _Sides]
_EXPLAINED = WrapValidator(_explain_padding)

ExplicitPadding1d = Annotated[_ExplicitPadding1d, BeforeValidator(_bare_pair), _EXPLAINED]
ExplicitPadding2d = Annotated[_ExplicitPadding2d, _EXPLAINED]
ExplicitPadding3d = Annotated[_ExplicitPadding3d, _EXPLAINED]
Padding1d = Annotated[_Named | _ExplicitPadding1d, BeforeValidator(_bare_pair), _EXPLAINED]
Padding2d = Annotated[_Named | _ExplicitPadding2d, _EXPLAINED]
Padding3d = Annotated[_Named | _ExplicitPadding3d, _EXPLAINED]
AnyPadding = _Named | Padding


def resolve_padding(
    padding: AnyPadding,
    input_shape: Sequence[int],
    kernel_size: Sequence[int],
    stride: PerDim,
    dilation: PerDim = 1,
) -> Padding:
    """Turn `"valid"` and `"same"` into numbers. If `"same"` is uneven, the end gets more."""
    if not isinstance(padding, str):
        return padding
    if padding == "valid" or len(input_shape) != len(kernel_size) + 2:  # The op reports a bad rank.
        return 0
    windows = parse_windows("'same' padding", len(kernel_size), kernel_size, stride, 0, dilation)
    totals = [
        max(window.span - 1 - (length - 1) % window.stride, 0)
        for window, length in zip(windows, input_shape[2:], strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]
