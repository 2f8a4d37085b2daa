"""The `tch` backend: libtorch, on the CPU or on the CUDA device that holds the arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

from burnjax.core import InputError
from burnjax.core.backend_registry import Autodiff, Backend
from burnjax.ops.backends.callback import Foreign
from burnjax.ops.base.namespace import Combine, Namespace, XpArray
from burnjax.ops.base.windows import Window, Windows

try:
    import array_api_compat.torch
    import torch
except ImportError as error:
    raise InputError(
        f"The tch backend needs PyTorch and array-api-compat, which did not load ({error}). "
        "Run `pip install 'burnjax[torch]'`, or choose another backend."
    ) from error


def create_backend() -> Backend:
    return Autodiff(Tch())


class TorchNamespace(Namespace):
    library = array_api_compat.torch

    def erf(self, x: XpArray) -> XpArray:
        return torch.erf(x)

    def erfc(self, x: XpArray) -> XpArray:
        return torch.erfc(x)

    def sigmoid(self, x: XpArray) -> XpArray:
        return torch.sigmoid(x)

    def cumulative_max(self, x: XpArray, axis: int) -> XpArray:
        return torch.cummax(x, axis).values

    def scatter_add(self, x: XpArray, axis: int, indices: XpArray, values: XpArray) -> XpArray:
        add = torch.index_add if indices.ndim == 1 else torch.scatter_add
        return add(x, axis, indices.long(), values)

    def scatter_reduce(
        self, x: XpArray, axis: int, indices: XpArray, values: XpArray, combine: Combine
    ) -> XpArray:
        if indices.ndim == 1:
            indices = indices.reshape(-1, *[1] * (x.ndim - 1 - axis)).expand(values.shape)
        reduce = {"mul": "prod", "min": "amin", "max": "amax"}[combine]
        return torch.scatter_reduce(x, axis, indices.long(), values, reduce)

    def assign(self, x: XpArray, slices: tuple[slice, ...], values: XpArray) -> XpArray:
        changed = x.clone()
        changed[slices] = values
        return changed

    def take_along_axis(self, x: XpArray, indices: XpArray, axis: int) -> XpArray:
        return torch.gather(x, axis, indices.long())

    def where(self, condition: XpArray, x: XpArray, y: XpArray) -> XpArray:
        return torch.where(condition, x, y)


class Tch(Foreign):
    xp = TorchNamespace()

    def view(self, buffer: Any) -> XpArray:
        return torch.from_dlpack(buffer)

    @contextlib.contextmanager
    def running(self, context: Any, buffer: Any) -> Iterator[None]:
        device = self.view(buffer).device
        if device.type == "cpu":
            yield
            return
        # On XLA's own stream, the work is ordered after its inputs and before its consumers.
        with device, torch.cuda.stream(torch.cuda.ExternalStream(context.stream, device)):
            yield

    def slide(self, x: XpArray, axis: int, window: Window) -> XpArray:
        return x.unfold(axis, window.span, window.stride)[..., :: window.dilation]

    def correlate(self, x: XpArray, weight: XpArray, windows: Windows, groups: int) -> XpArray:
        convolve = getattr(torch, f"conv{len(windows)}d")
        strides, dilations = [each.stride for each in windows], [each.dilation for each in windows]
        return convolve(x.movedim(-1, 1), weight, None, strides, 0, dilations, groups).movedim(
            1, -1
        )
