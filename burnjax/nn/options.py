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

from burnjax.ops.windows import Padding, Window


def _for_both_dims(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


def _explain_padding(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            f"got {value!r}, but expected 'valid', 'same', one int, or one entry a spatial dim, "
            "each an int or a (before, after) pair. None may be negative."
        ) from None


Pair = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_for_both_dims)]
_Sides = NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt]
Padding2d = Annotated[
    Literal["valid", "same"] | NonNegativeInt | tuple[_Sides, _Sides],
    WrapValidator(_explain_padding),
]


def resolve_padding(
    padding: Padding2d,
    input_shape: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] = (1, 1),
) -> Padding:
    """Turn `"valid"` and `"same"` into numbers. `"same"` puts an odd cell at the end."""
    if not isinstance(padding, str):
        return padding
    if padding == "valid" or len(input_shape) != len(kernel_size) + 2:  # The op reports a bad rank.
        return 0
    totals = [
        max(window.span - 1 - (length - 1) % window.stride, 0)
        for window, length in zip(
            map(Window, kernel_size, stride, dilation), input_shape[2:], strict=True
        )
    ]
    return [(total // 2, total - total // 2) for total in totals]
