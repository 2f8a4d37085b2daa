"""Declaring a module's fields."""

import dataclasses
import functools
import inspect
from typing import Any

_NAME = "burnjax_name"


def field(*, name: str | None = None, **options: Any) -> Any:
    """Declare a field, with the `options` of `dataclasses.field`, such as `default` or `init`.

    `name` replaces the field's own name in ids.
    """
    if name is not None and (not name or "." in name):
        raise ValueError(f"field got the name {name!r}, but expected a word without dots.")
    return dataclasses.field(metadata={_NAME: name}, **options)


def id_names(cls: type) -> dict[str, str]:
    """Map each field of a module class to its name in ids, in field order."""
    return _id_names(cls)


@functools.cache
def _id_names(cls: Any) -> dict[str, str]:
    return {each.name: each.metadata.get(_NAME) or each.name for each in dataclasses.fields(cls)}


def check_fields_hide_no_method(cls: type) -> None:
    """Check a class that is about to become a dataclass."""
    inherited = id_names(cls.__mro__[1]) if dataclasses.is_dataclass(cls.__mro__[1]) else {}
    for name in (*inherited, *inspect.get_annotations(cls)):
        for owner in cls.__mro__:
            if _is_method(owner, name):
                raise TypeError(
                    f"The field {name!r} of {cls.__name__} clashes with {owner.__name__}.{name}. "
                    f"Rename the field. To keep its ids, declare "
                    f"`{name}_: ... = burnjax.field(name={name!r})`."
                )


def _is_method(owner: type, name: str) -> bool:
    member = vars(owner).get(name)
    if isinstance(member, property | classmethod | staticmethod):
        return True
    if not inspect.isfunction(member):
        return False
    # A function from elsewhere is a field's default, as in `activation: Callable = ops.relu`.
    is_default = name in inspect.get_annotations(owner)
    return not is_default or member.__qualname__ == f"{owner.__qualname__}.{name}"
