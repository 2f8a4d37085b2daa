"""Burn's layout, which is also the modules' own, and the base of the other adapters."""

from collections.abc import Collection, Iterator
from typing import Any

from burnjax import nn
from burnjax.core.flatten import children
from burnjax.core.param import Variable
from burnjax.store.adapters.tensor_spec import TensorSpec, dotted, spec_of

NORMS = (nn.BatchNorm, nn.LayerNorm, nn.RmsNorm, nn.GroupNorm, nn.InstanceNorm)


class BurnAdapter:
    """Names each array by its id. `names` are those in the file being loaded, or None to save."""

    def __init__(self, names: Collection[str] | None) -> None:
        self.names = names
        paths = (name.split(".") for name in names or ())
        self._prefixes = {".".join(path[: end + 1]) for path in paths for end in range(len(path))}

    def specs(self, value: Any, id: str = "", name: str = "") -> Iterator[TensorSpec]:
        """Yield the tensors of `value`, which is at `id` in the model and `name` in the file."""
        renamed = self.child_names(value, name)
        for field, part in self.children(value):
            inner = dotted(id, field)
            if isinstance(part, Variable):
                yield self.variable_spec(value, field, part, inner, name)
            else:
                yield from self.specs(part, inner, renamed.get(field, dotted(name, field)))

    def variable_spec(
        self, owner: Any, field: Any, variable: Variable, id: str, prefix: str
    ) -> TensorSpec:
        return spec_of(dotted(prefix, field), id, variable)

    def children(self, owner: Any) -> list[tuple[Any, Any]]:
        return children(owner)

    def child_names(self, owner: Any, name: str) -> dict[Any, str]:
        """Return the full name in the file of each child that this layout renames."""
        return {}

    def has(self, name: str) -> bool:
        """Whether the file holds this name, or one below it. A file being saved holds any."""
        return self.names is None or name in self._prefixes

    def lacks(self, name: str) -> bool:
        """Whether the file does not hold this name. A file being saved also lacks any."""
        return self.names is None or not self.has(name)
