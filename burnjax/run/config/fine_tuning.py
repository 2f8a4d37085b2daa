"""Fine-tuning from a config: what follows from `model.pretrained`, and LoRA and quantization."""

from typing import Literal

import jax
from pydantic import Field, PositiveFloat, PositiveInt

from burnjax import models, nn
from burnjax.core import Config, InputError, Module, named_modules
from burnjax.core.config import FractionBelowOne
from burnjax.core.flatten import FlatModule
from burnjax.models._internal import FAMILIES, find_pretrained
from burnjax.nn._internal import quantize_weights
from burnjax.run.config.kinds import kind_of, model_kinds
from burnjax.run.config.schema import KINDS
from burnjax.run.config.types import Toml
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tasks import task_of

_EPOCHS, _LORA_RATE, _HEAD_RATE = 3, 3e-4, 1e-3


class Lora(Config):
    """Freezes the model, but for a classifier, and trains low-rank adapters."""

    rank: PositiveInt = Field(default=8, description="The inner size of each adapter.")
    alpha: PositiveFloat | None = Field(
        default=None, description="Adapters are scaled by `alpha / rank`. By default, `rank`."
    )
    pattern: str | tuple[str, ...] | None = Field(
        default=None, description="Globs over the weights' ids. By default, all but the head's."
    )
    rank_pattern: dict[str, PositiveInt] | None = Field(
        default=None, description="Globs over those ids, each with another rank."
    )
    alpha_pattern: dict[str, PositiveFloat] | None = Field(
        default=None, description="Globs over those ids, each with another alpha."
    )
    use_rslora: bool = Field(default=False, description="Scale by `alpha / sqrt(rank)` instead.")
    dropout: FractionBelowOne = Field(
        default=0.0, description="The dropout probability on each adapter's input."
    )
    modules_to_save: str | tuple[str, ...] = Field(
        default=(), description="Globs over the ids of weights to train in full."
    )


class Quantize(Config):
    """Freezes Linear and embedding weights, and keeps them in fewer bits."""

    bits: Literal[8, 4] = Field(default=8, description="The size of a weight.")
    block: PositiveInt | None = Field(
        default=None, description="The weights that share a scale. By default, 32 for 4 bits."
    )
    pattern: str | tuple[str, ...] | None = Field(
        default=None,
        description="Globs over the weights' ids. By default, all but a classifier's, and the "
        "embeddings and a language model's head keep 8 bits.",
    )


class PretrainedOptions(Config):
    """The keys that every kind of model has."""

    pretrained: str | None = Field(
        default=None,
        description="A folder, or a name on the Hugging Face Hub. See [Pretrained models]"
        "(pretrained.md#from-a-config).",
    )
    revision: str | None = Field(
        default=None,
        description="A branch, tag or commit of `pretrained` on the Hub. A run records the commit, "
        "and resumes from it.",
    )
    family: str | None = Field(
        default=None,
        description="[A family of your own](pretrained.md#training-it-from-a-config) to import and "
        "register, as `package.module:Family`.",
    )
    unset: tuple[str, ...] = Field(
        default=(), description="Options to set to `None`, for which TOML has no value."
    )
    freeze: bool | str | tuple[str, ...] = Field(
        default=False, description="Globs over the ids not to train, or true for all but the head."
    )
    lora: PositiveInt | Lora | None = Field(default=None, description="The rank, or a table.")
    quantize: Literal[8, 4] | Quantize | None = Field(
        default=None, description="The bits, or a table."
    )


def with_fine_tuning_defaults(tables: Toml) -> Toml:
    """Fill in the model's kind, and the rate, epochs and batch size that suit its weights."""
    model, optimizer, train = (tables.get(name, {}) for name in ("model", "optimizer", "train"))
    if not all(isinstance(x, dict) for x in (model, optimizer, train)):
        return tables
    if not isinstance(model.get("pretrained"), str):
        return tables
    revision = model["revision"] if isinstance(model.get("revision"), str) else None
    name = model.get("kind") or kind_of(find_pretrained(model["pretrained"], revision).family)
    if (kind := model_kinds().get(str(name))) is None or (family := kind.family) is None:
        return tables
    data = tables["data"] if isinstance(tables.get("data"), dict) else {}
    own = getattr(KINDS["data"].get(str(data.get("kind"))), "learning_rates", None)
    rate = (own or (family.learning_rate, _LORA_RATE))["lora" in model]
    if optimizer.get("kind", "adamw") in ("adamw", "adam"):
        optimizer = {"lr": _HEAD_RATE if model.get("freeze") is True else rate} | optimizer
    train = {"epochs": _EPOCHS, "batch_size": family.batch_size} | train
    return tables | {"model": {"kind": name} | model, "optimizer": optimizer, "train": train}


def adapted(
    model: Module,
    options: PretrainedOptions,
    head: list[str],
    preprocessing: Preprocessing,
    key: jax.Array,
) -> Module:
    """Quantize the model, and add its adapters. A classifier stays as it is."""
    lora, quantize = options.lora, options.quantize
    classifier = head if task_of(preprocessing).has_targets else []

    def all_but(parts: list[str], *layers: type[Module]) -> tuple[str, ...]:
        paths = (path for path, x in named_modules(model).items() if isinstance(x, layers))
        tops = dict.fromkeys(path.partition(".")[0] for path in paths)
        return tuple(f"{top}.*" for top in tops if top not in parts)

    try:
        if quantize is not None:
            given = quantize if isinstance(quantize, Quantize) else Quantize(bits=quantize)
            pattern = given.pattern or all_but(classifier, nn.Linear, nn.Embedding)
            head_bits = given.bits if given.pattern or preprocessing.quantizes_head_alike else 8
            divides = preprocessing.quantizes_by_division
            model = quantize_weights(model, given.bits, given.block, pattern, head_bits, divides)
        if lora is not None:
            lora = lora if isinstance(lora, Lora) else Lora(rank=lora)
            pattern, key = lora.pattern or all_but(head, nn.Linear), jax.random.fold_in(key, 1)
            model = nn.apply_lora(model, key=key, **dict(lora.replace(pattern=pattern)))
            model = unfrozen(model, classifier)
    except ValueError as error:
        raise InputError(f"model.lora or model.quantize: {error}") from None
    return model


def head_of(model: Module, family: models.Family | None) -> list[str]:
    """A tied head has no ids of its own, so it is not always the last of them."""
    if family is None:  # A user's function may return a family's model all the same.
        config = getattr(model, "config", None)
        family = next((x for x in FAMILIES.values() if isinstance(config, x.config_class)), None)
    names = (family or models.Family).head_layers
    layers = [name for name in names if isinstance(getattr(model, name, None), Module)]
    return layers or [FlatModule(model).variables()[-1].id.partition(".")[0]]


def unfrozen(model: Module, parts: list[str]) -> Module:
    for part in parts:
        model = model.require_grad(f"{part}.*")
    return model
