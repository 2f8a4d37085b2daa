"""The `tch` backend: libtorch, on the CPU or on the CUDA device that holds the arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

from burnjax.core import InputError
from burnjax.core.backend_registry import Autodiff, Backend
from burnjax.ops.backends.callback import Foreign
from burnjax.ops.base.namespace import Namespace
from burnjax.ops.base.windows import Window, Windows

try:
    import array_api_compat.torch
    import torch
except ImportError as error:
    raise InputError(
        f"The tch backend needs PyTorch, which did not load ({error}). "
        "Install it with `pip install torch`, or choose another backend."
    ) from error


def create_backend() -> Backend:
    return Autodiff(Tch())


class TorchNamespace(Namespace):
    library = array_api_compat.torch

    def erf(self, x: Any) -> Any:
        return torch.erf(x)

    def sigmoid(self, x: Any) -> Any:
        return torch.sigmoid(x)

    def cumulative_max(self, x: Any, axis: int) -> Any:
        return torch.cummax(x, axis).values

    def scatter_add(self, x: Any, axis: int, indices: Any, values: Any) -> Any:
        add = torch.index_add if indices.ndim == 1 else torch.scatter_add
        return add(x, axis, indices.long(), values)

    def assign(self, x: Any, slices: tuple[slice, ...], values: Any) -> Any:
        changed = x.clone()
        changed[slices] = values
        return changed

    def take_along_axis(self, x: Any, indices: Any, axis: int) -> Any:
        return torch.gather(x, axis, indices.long())

    def where(self, condition: Any, x: Any, y: Any) -> Any:
        return torch.where(condition, x, y)


class Tch(Foreign):
    xp = TorchNamespace()

    def view(self, buffer: Any) -> Any:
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

    def slide(self, x: Any, axis: int, window: Window) -> Any:
        return x.unfold(axis, window.span, window.stride)[..., :: window.dilation]

    def correlate(self, x: Any, weight: Any, windows: Windows, groups: int) -> Any:
        convolve = getattr(torch, f"conv{len(windows)}d")
        strides, dilations = [each.stride for each in windows], [each.dilation for each in windows]
        return convolve(x.movedim(-1, 1), weight, None, strides, 0, dilations, groups).movedim(
            1, -1
        )
