"""Containers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, overload

from burnjax.core import Module

Layer = Callable[[Any], Any]


class Sequential(Module):
    """Calls modules, or functions such as `ops.relu`, in turn. Ids start with `layers.0`.

    An index gives a layer, and a slice a shorter `Sequential` with the same weights. `len` and
    `for` work as on a list.

    Args:
        *layers: The layers, one by one or in a list. Each takes the output of the one before.

    >>> model = nn.Sequential(nn.LinearConfig(4, 3).init(key), ops.relu, nn.Dropout(0.1))
    >>> len(model), model[-1], model[:2](jnp.ones((2, 4))).shape
    (3, Dropout(prob=0.1), (2, 3))
    """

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

    @overload
    def __getitem__(self, index: int) -> Layer: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Layer | Self:
        if isinstance(index, slice):
            return self.replace(layers=self.layers[index])
        return self.layers[index]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __bool__(self) -> bool:
        return True  # Like any module, even without a layer.
