"""What `model.kind` may name: the ready models, and the registered families."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any

import pydantic
from pydantic import Field, PositiveInt

from burnjax import models
from burnjax.core import Config, InputError
from burnjax.models._internal import FAMILIES
from burnjax.run import plugins
from burnjax.run.tasks import TASKS


@dataclasses.dataclass(frozen=True)
class ModelKind:
    config_class: type[Config]
    heads: Collection[str]  # A task names those that fit its data.
    family: models.Family | None = None

    @property
    def schema(self) -> type[Config]:
        """The keys of its `[model]` table."""
        return self.config_class if self.family is None else _schema_of(self.family)


_READY_MODELS = {
    "mlp": ModelKind(models.MlpConfig, ["tabular_classification"]),
    "convnet": ModelKind(models.ConvNetConfig, ["image_classification"]),
    "mobilenet": ModelKind(models.MobileNetConfig, ["image_classification"]),
    "lstm": ModelKind(models.LstmNetConfig, ["time_series_classification"]),
    "transformer_classifier": ModelKind(
        models.TransformerClassifierConfig, ["sequence_classification"]
    ),
}


def model_kinds() -> dict[str, ModelKind]:
    """Of the families that share a kind, the one of that `model_type` or else the first has it."""
    kinds: dict[str, ModelKind] = {}
    trained = {head for task in TASKS.values() for head in task.heads}
    for family in FAMILIES.values():
        heads = set(family.architectures.values())
        if heads & trained and (family.kind not in kinds or family.kind == family.model_type):
            kinds[family.kind] = ModelKind(family.config_class, heads, family)
    return _READY_MODELS | kinds


def kind_of(family: models.Family) -> str:
    """Return the `model.kind` that builds this family's model, and no other."""
    if (kind := model_kinds().get(family.kind)) is None or kind.family is None:
        raise InputError(
            f"The model is a {family.model_type} model, which a config cannot train yet. Name a "
            "function that calls models.from_pretrained as model.kind, with your own train.loss."
        )
    if kind.config_class is not family.config_class:
        raise InputError(
            f"{type(family).__name__} and {type(kind.family).__name__} share the kind "
            f"{family.kind!r}, but not their config_class. Give one of them another kind."
        )
    return family.kind


class ModelSchemas(Mapping[str, type[Config]]):
    """The schema of each kind, as of now: a family may be registered at any time."""

    def __getitem__(self, kind: str) -> type[Config]:
        return model_kinds()[kind].schema

    def __iter__(self) -> Iterator[str]:
        return iter(model_kinds())

    def __len__(self) -> int:
        return len(model_kinds())


@functools.cache
def _schema_of(family: models.Family) -> type[Config]:
    """The family's config with its defaults for runs, and with a row's length if it reads text."""
    base, fields = family.config_class, family.config_class.model_fields
    changed: dict[str, Any] = {
        name: (Annotated[fields[name].annotation, Field(), *fields[name].metadata], default)
        for name, default in {**family._variant, **family.scratch_options}.items()
        if name in fields
    }
    if "vocab_size" in fields and "max_length" not in fields:
        length = Field(default=None, description="The tokens in a row.")
        changed["max_length"] = (PositiveInt | None, length)
    if issubclass(base, models.GptConfig):
        about = "The number of position embeddings. By default, a pretrained model's, or else "
        positions = Field(default=None, description=f"{about}`max_length`.")
        changed["max_positions"] = (PositiveInt | None, positions)
    return pydantic.create_model(base.__name__, __base__=base, __doc__=family.__doc__, **changed)


def name_of(family: models.Family | None) -> str | None:
    """Return the `model.family` that a run stores, if the family is a user's."""
    home = type(family).__module__
    is_users = family is not None and not home.startswith("burnjax.")
    return f"{home}:{type(family).__name__}" if is_users else None


def registered_family(name: str) -> models.Family:
    """Return the family that `model.family` names, and import it unless it is registered."""
    home, _, class_name = name.partition(":")
    for family in FAMILIES.values():
        # Another program imports a script under the name of its file.
        is_from_script = home == "__main__" and type(family).__name__ == class_name
        if (own := name_of(family)) and (own == name or is_from_script):
            return family
    if home == "__main__":
        raise InputError(
            f"model.family is {name!r}, a family that a script defined, and it is not registered. "
            f'Register it first, or set model.family to "package.module:{class_name}".'
        )
    found = plugins.load("model.family", name)
    if not (isinstance(found, type) and issubclass(found, models.Family)):
        raise InputError(f"model.family is {name!r}, but expected a subclass of models.Family.")
    try:
        return FAMILIES[models.register_family(found).model_type]
    except TypeError as error:
        raise InputError(f"model.family: {error}") from None
