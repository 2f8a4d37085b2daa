"""The bases of the configs whose options go to their layer under the same names."""

import types
from typing import Any, Generic, TypeVar, get_args

from burnjax.core import Config, Module
from burnjax.core.fields import id_names

M = TypeVar("M", bound=Module)


class LayerConfig(Config, Generic[M]):
    """A subclass names its layer, as in `class GluConfig(WeightlessConfig[Glu])`."""

    def __class_getitem__(cls, layer: Any) -> Any:
        # pydantic would make one more class for each layer, which slows the import.
        return types.GenericAlias(cls, layer)

    @classmethod
    def _layer(cls) -> type[M]:
        bases = (base for each in cls.__mro__ for base in vars(each).get("__orig_bases__", ()))
        arguments = (x for base in bases for x in get_args(base) if isinstance(x, type))
        layer: type[Any] = next(x for x in arguments if issubclass(x, Module))
        return layer

    def _build(self, **fields: Any) -> M:
        """Each field of the layer that is not given takes the option of its name."""
        layer = self._layer()
        options = {name: x for name, x in self if name in id_names(layer)}
        return layer(**options | fields)


class WeightlessConfig(LayerConfig[M]):
    def init(self) -> M:
        """Return the module, in training mode. It has no weights."""
        return self._build()
