"""What each framework calls a module's arrays, and how it lays them out.

The type of the layer that holds an array decides, and never the array's name.
"""

from collections.abc import Collection

from burnjax.core import Module
from burnjax.nn._internal import has_parametrizations
from burnjax.store.adapters.burn import BurnAdapter
from burnjax.store.adapters.flax import FlaxAdapter
from burnjax.store.adapters.pytorch import PyTorchAdapter
from burnjax.store.adapters.tensor_spec import TensorSpec

ADAPTERS = {"burn": BurnAdapter, "pytorch": PyTorchAdapter, "flax": FlaxAdapter}


def tensor_specs(
    model: Module, layout: str, names: Collection[str] | None = None
) -> list[TensorSpec]:
    """List the tensors that this layout has for the model. A tied weight is there under each name.

    Where a framework has two ways to store a layer, the `names` in the file choose between them.
    """
    if layout != "burn" and has_parametrizations(model):
        raise ValueError(
            f"The layout {layout!r} has no names for adapters, quantized or normalized weights. "
            "Add those after loading, and call nn.remove_parametrizations before saving."
        )
    return list(ADAPTERS[layout](names).specs(model))
