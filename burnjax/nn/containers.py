"""A chain of layers."""

from collections.abc import Callable, Sequence
from typing import Any

from burnjax.core import Module

Layer = Callable[[Any], Any]


class Sequential(Module):
    """Calls modules, or functions such as `ops.relu`, in turn. Ids start with `layers.0`."""

    layers: list[Layer]

    def __init__(self, *layers: Layer | Sequence[Layer]) -> None:
        """Take the layers one by one, or in a list."""
        chain: list[Any] = []
        for each in layers:
            chain += each if isinstance(each, Sequence) else [each]
        for number, layer in enumerate(chain):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(
                    f"Sequential got {layer!r:.60} as layer {number}, but expected a module or a "
                    "function. Call a config's init(), and give a class its parentheses."
                )
        vars(self)["layers"] = chain

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
