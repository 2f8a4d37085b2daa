"""Module: the base class of every layer and model."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from burnjax.core import display, pytree, records, transforms, validation
from burnjax.core.devices import Device, DeviceLike, devices_of, transfer
from burnjax.core.dtypes import as_array, describe, is_float
from burnjax.core.errors import suggest
from burnjax.core.fields import check_fields_hide_no_method, field, id_names
from burnjax.core.flatten import FlatModule, Leaf, Node, count_params
from burnjax.core.layouts import with_layouts
from burnjax.core.param import Param, Variable, rewrap
from burnjax.core.visitors import ModuleMapper, ModuleVisitor, as_function

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _HasForward(Protocol[P, T_co]):
    """Gives a module's call the signature of its `forward`, for type checkers."""

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


class _ModuleMeta(abc.ABCMeta):
    if not TYPE_CHECKING:  # Type checkers should see each dataclass's own signature.

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            module = super().__call__(*args, **kwargs)
            validation.validate(module)
            return module


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(field, dataclasses.field)
)
class Module(Node, metaclass=_ModuleMeta):
    """A frozen dataclass and a pytree. Subclass it, declare fields, and define `forward`.

    A field holds a `Param`, a `State`, a bare array (a constant: saved, but not trained), a
    module, or a list, tuple or dict of these. Anything else is static. An array's id is its dotted
    path. One `Param` in two places is weight tying.

    >>> class Scale(bj.Module):
    ...     factor: bj.Param
    ...
    ...     def forward(self, x):
    ...         return self.factor.value * x
    >>> model = Scale(bj.Param(2.0))
    >>> model(3.0).item(), list(model.params())
    (6.0, ['factor'])
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_fields_hide_no_method(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        pytree.register(cls)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. `module(x)` calls this."""
        raise NotImplementedError(f"{type(self).__name__} was called, but defines no forward.")

    def __call__(self: _HasForward[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return `self.forward(*args, **kwargs)`."""
        return self.forward(*args, **kwargs)

    def __repr__(self) -> str:
        return display.outline(self)

    def apply(
        self, *args: Any, key: Array | None = None, rows: Array | None = None, **kwargs: Any
    ) -> tuple[Any, Self]:
        """Call the module, and return its output and the module with its new State.

        `key` feeds layers that draw. `rows`, a bool vector, marks the real rows of a padded batch.
        """
        return transforms.apply(type(self).__call__, self, *args, key=key, rows=rows, **kwargs)

    def params(self) -> dict[str, Array]:
        """Return the trainable arrays by id: what `jax.grad` and optax should see."""
        return with_layouts(self, _trainable(FlatModule(self)))

    def with_params(self, params: Mapping[str, Array]) -> Self:
        """Return a copy with new values for all or some of `params()`."""
        if not isinstance(params, Mapping):
            raise TypeError(
                f"with_params got a {type(params).__name__}, but expected a dict like params()."
            )
        flat = FlatModule(self)
        current = _trainable(flat)
        for id, array in params.items():
            if id not in current:
                raise ValueError(
                    f"with_params got {id!r}, which is not among this {type(self).__name__}'s "
                    f"params(), where a tie has its first id only. {suggest(id, current)}"
                )
            if not is_float(array) or array.shape != current[id].array.shape:
                raise ValueError(
                    f"with_params got {describe(array):.60} for {id!r}, but expected floats of "
                    f"shape {current[id].array.shape}."
                )
        return flat.with_arrays({id: as_array(array, repr(id)) for id, array in params.items()})

    def num_params(self) -> int:
        """Count the values in float Params, frozen or not. A tie counts once."""
        return count_params(self)

    @property
    def training(self) -> bool:
        """False after `valid()`."""
        return self._training

    def valid(self) -> Self:
        """Return a copy in eval mode, which can be called with no `apply` and no key."""
        return FlatModule(self).rebuild(lambda leaf: leaf.content, training=False)

    def train(self) -> Self:
        """Undo `valid()`."""
        return FlatModule(self).rebuild(lambda leaf: leaf.content, training=True)

    def visit(self, visitor: ModuleVisitor | Callable[[str, Array], object]) -> None:
        """Show each Param and State to `visitor`, once each, in field order."""
        see = as_function(visitor, ModuleVisitor, "visit")
        for leaf in FlatModule(self).variables():
            see(leaf.id, leaf.array)

    def map(self, mapper: ModuleMapper | Callable[[str, Array], Array]) -> Self:
        """Return a copy with each Param and State passed through `mapper`, in field order."""
        change = as_function(mapper, ModuleMapper, "map")
        flat = FlatModule(self)
        return flat.with_arrays(
            {
                leaf.id: as_array(change(leaf.id, leaf.array), f"What map made of {leaf.id!r}")
                for leaf in flat.variables()
            }
        )

    def devices(self) -> list[Device]:
        """List the devices that hold the module's arrays, in field order, without duplicates."""
        found = (device for leaf in FlatModule(self).leaves for device in devices_of(leaf.array))
        return list(dict.fromkeys(found))

    def to_device(self, device: DeviceLike) -> Self:
        """Move every array. Gradients flow back to the original."""
        return FlatModule(self).rebuild(lambda leaf: leaf.with_array(transfer(leaf.array, device)))

    def fork(self, device: DeviceLike | None = None) -> Self:
        """Return a copy with its own buffers, tied to nothing outside and passing no gradient."""
        forked = FlatModule(self).rebuild(
            lambda leaf: leaf.with_array(jnp.copy(lax.stop_gradient(leaf.array)))
        )
        return forked if device is None else forked.to_device(device)

    def no_grad(self, pattern: str = "*") -> Self:
        """Freeze each Param and State that has an id which matches the glob `pattern`."""
        return self._with_frozen(pattern, frozen=True)

    def require_grad(self, pattern: str = "*") -> Self:
        """Undo `no_grad` where an id matches the glob `pattern`."""
        return self._with_frozen(pattern, frozen=False)

    def _with_frozen(self, pattern: str, frozen: bool) -> Self:
        flat = FlatModule(self)
        ids = [id for leaf in flat.variables() for id in leaf.ids]
        matches = {id for id in ids if fnmatchcase(id, pattern)}
        if not matches and pattern != "*":
            is_prefix = any(id.startswith(f"{pattern}.") for id in ids)
            raise ValueError(
                f"The pattern {pattern!r} matches no id of this {type(self).__name__}. "
                + (f"Did you mean '{pattern}.*'?" if is_prefix else suggest(pattern, ids))
            )

        def change(leaf: Leaf) -> Any:
            variable = leaf.content
            if (
                not isinstance(variable, Variable)
                or variable.frozen == frozen
                or matches.isdisjoint(leaf.ids)
            ):
                return variable
            detach = frozen and isinstance(variable.array, Tracer)
            array = lax.stop_gradient(variable.array) if detach else variable.array
            return rewrap(variable, array, frozen=frozen)

        return flat.rebuild(change)

    def into_record(self, precision: records.Precision = "full") -> records.Record:
        """Copy each Param and State to a NumPy array, by id.

        `"full"` keeps the dtypes. `"half"` and `"double"` give floats and signed integers
        16 and 64 bits, and raise if a value does not fit. Any constants and LoRA scales are in the
        dict's attribute `constants`, where `load_record` finds them.
        """
        return records.into_record(self, precision)

    def load_record(self, record: Mapping[str, jax.typing.ArrayLike]) -> Self:
        """Return a copy with the record's values, in this module's dtypes and on its devices."""
        return records.load_record(self, record)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with some fields changed. `__post_init__` does not run again."""
        names = id_names(type(self))
        for name in fields.keys() - names.keys():
            raise TypeError(f"{type(self).__name__} has no field {name!r}. {suggest(name, names)}")
        changed = copy.copy(self)
        vars(changed).update(fields)
        vars(changed).pop("forward", None)  # That of `with_forwards` calls the original.
        validation.validate(changed)
        validation.check_ties_kept("replace", self, changed)
        return changed


def _trainable(flat: FlatModule[Any]) -> dict[str, Param]:
    return {leaf.id: leaf.content for leaf in flat.variables(Param) if leaf.content.trainable}
