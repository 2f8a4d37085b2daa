"""The base class of configs: frozen, validated, positional, and convertible to JSON."""

import inspect
import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self, dataclass_transform, get_args

import numpy as np
import pydantic
from pydantic_core import ErrorDetails

from burnjax.core import config_help
from burnjax.core.errors import InputError, suggest

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(pydantic.BaseModel)

Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, pydantic.Field(ge=0, lt=1)]

_NAMES_IN_FILES = {"tuple": "list", "a valid ": "a ", "a integer": "an integer"}


class _ConfigMeta(ModelMetaclass):
    if not TYPE_CHECKING:  # Type checkers should see each config's own signature.

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:  # noqa: N805
            names = [name for name, field in cls.model_fields.items() if field.is_required()]
            if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
                raise TypeError(
                    f"{cls.__name__} got {len(args)} positional arguments and the keywords "
                    f"{list(kwargs)}, but takes {names} by position, once each. Name the others."
                )
            return cls.from_dict({**dict(zip(names, args, strict=False)), **kwargs})

        # These two are worked out when they are read, so that an import does not pay for them.
        @property
        def __signature__(cls) -> inspect.Signature:  # noqa: N805
            return config_help.signature(cls)

        @__signature__.setter
        def __signature__(cls, _: object) -> None:  # noqa: N805
            """Drop the one that pydantic assigns, in which every field is keyword-only."""

        @property
        def __doc__(cls) -> str | None:  # noqa: N805
            return config_help.docstring(cls)

        @__doc__.setter
        def __doc__(cls, text: str | None) -> None:  # noqa: N805
            vars(type)["__doc__"].__set__(cls, text)

        def __dir__(cls) -> list[str]:  # noqa: N805
            """Keep pydantic's members out of `help`. They still work."""
            names = set(super().__dir__()) - set(dir(pydantic.BaseModel))
            return [name for name in names if not name.startswith("_")]


@dataclass_transform(frozen_default=True, field_specifiers=(pydantic.Field,))
class Config(pydantic.BaseModel, metaclass=_ConfigMeta):
    """A frozen, validated set of options. Subclass it and declare fields, as for a pydantic model.

    Required fields may be given by position, and the others by keyword. A bad value raises an
    `InputError`. `help` shows each field with its default and its description, which comes from
    the docstring's `Attributes:` section, from `pydantic.Field(description=...)`, or from a base
    class.

    >>> class BlockConfig(bj.Config):
    ...     width: int
    ...     dropout: float = 0.1
    >>> BlockConfig(64).replace(dropout=0.0)
    BlockConfig(width=64, dropout=0.0)
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        config_help.describe_fields(cls)

    @classmethod
    def __pydantic_on_complete__(cls) -> None:
        config_help.describe_fields(cls)  # A field with a forward reference was made anew.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _accept_lists_and_numpy_scalars(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {name: _plain(value) for name, value in values.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build the config, or raise an `InputError` that lists every problem."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = explain(cls, error)
        raise InputError("\n  ".join([f"Invalid {cls.__name__}:", *problems]))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Build the config from what `to_json` wrote, with the checks of `from_dict`."""
        return cls.from_dict(json.loads(text))

    def to_json(self) -> str:
        """Return every field as indented JSON, those at their default too."""
        return self.model_dump_json(indent=2)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some fields changed."""
        # Iterating over a config would also give the values of its cached properties.
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return self.from_dict(fields | (self.model_extra or {}) | changes)


def chosen_by_kind(union: Any) -> pydantic.BeforeValidator:
    """Annotate a union of configs, so that a `kind` alone, or a table with one, also picks one.

    A union that holds the class being defined is given as a function that returns it.
    """

    def choose(value: Any) -> Any:
        members = get_args(union) or get_args(union())
        kinds = {each.model_fields["kind"].default: each for each in members}
        if isinstance(value, members):
            return value
        options = {"kind": value} if isinstance(value, str) else value
        if not isinstance(options, Mapping) or not isinstance(options.get("kind"), str):
            raise ValueError(
                f"got {value!r:.60}, but expected a config, such as "
                f"{members[0].__name__}(), or a table with a kind. {suggest('', kinds)}"
            )
        if options["kind"] not in kinds:
            raise ValueError(f"there is no {options['kind']!r}. {suggest(options['kind'], kinds)}")
        return kinds[options["kind"]].from_dict(options)

    return pydantic.BeforeValidator(choose)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def explain(
    cls: type[Config],
    error: pydantic.ValidationError,
    prefix: str = "",
    may_lack: Collection[str] = (),
) -> list[str]:
    """Word each problem as one line that starts with `prefix` and the field's name."""
    lines: dict[str, str] = {}
    for details in error.errors():
        name = str(details["loc"][0]) if details["loc"] else ""
        if not (name in may_lack and details["type"] == "missing"):
            # One line a field: a bad item also makes its list too short, say.
            lines.setdefault(name, _explain_one(cls, details, prefix))
    return list(lines.values())


def _explain_one(cls: type[Config], details: ErrorDetails, prefix: str) -> str:
    location, kind = details["loc"], details["type"]
    name = prefix + "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in location
    ).lstrip(".")
    if kind == "extra_forbidden":
        known = cls.model_fields if len(location) == 1 else ()
        return f"{name} is not a known key. {suggest(location[-1], known) if known else ''}".strip()
    if kind == "missing":
        return f"{name} is required."
    if kind == "value_error":
        return f"{name.rstrip('.')}: {details['ctx']['error']}".lstrip(": ")
    expected = details["msg"].replace("Input ", "it ", 1)
    for python_name, name_in_files in _NAMES_IN_FILES.items():
        expected = expected.replace(python_name, name_in_files)
    return f"{name or 'The config'} is {details['input']!r:.80}, but {expected}."
