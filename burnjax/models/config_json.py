"""Reading a model's `config.json`, and writing back only what has changed."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from burnjax.core import Config, InputError
from burnjax.models.family import Family, Fields, head_of

# They describe one classifier, and go when another takes its place.
LABEL_FIELDS = (
    *("id2label", "label2id", "num_labels", "problem_type", "finetuning_task"),
    "decision_threshold",  # A run's.
    *("label_names", "label_descriptions", "label_indices"),  # timm's.
)
_MAX_LAYERS, _MAX_SIZE = 10_000, 2**31 - 1

_Size = Annotated[int, Field(gt=0, le=_MAX_SIZE)]
_Sides = _Size | Annotated[list[_Size], Field(min_length=2, max_length=2)]
_Rate = Annotated[float, Field(ge=0, lt=1)]
# The fields that families compute with. A config class checks those that are only passed on.
_TYPES: dict[str, tuple[Any, str]] = {
    name: (kind, description)
    for names, kind, description in [
        ("architectures layer_types", list[str] | None, "a list of names"),
        ("id2label", dict[Annotated[str, Field(pattern=r"^\d+$")], Any] | None, "labels by number"),
        ("rope_scaling rope_parameters", dict[str, Any] | None, 'a table with a "rope_type"'),
        ("pretrained_cfg", dict[str, Any], "a table"),
        ("model_args", dict[str, Any] | None, "a table"),
        ("eos_token_id", int | list[int] | None, "a token, or a list of them"),
        ("pad_token_id decoder_start_token_id", int | None, "a token"),
        ("image_size patch_size", _Sides, "a side, or a height and a width"),
        (
            "num_channels embedding_size num_hidden_layers max_position_embeddings",
            _Size,
            "a positive integer",
        ),
        ("original_max_position_embeddings", PositiveInt | None, "a positive integer"),
        ("max_window_layers num_labels num_classes", int, "an integer"),
        ("rope_theta", PositiveFloat | None, "a positive number"),
        ("router_aux_loss_coef", Annotated[float, Field(ge=0)], "a number that is not negative"),
        ("output_router_logits", bool | None, "true or false"),
        ("hidden_dropout seq_classif_dropout", _Rate | None, "a probability"),
        ("feed_forward_proj architecture", str, "a name"),
        ("tie_word_embeddings use_sliding_window is_gated_act", bool | None, "true or false"),
    ]
    for name in names.split()
}


def read_config(family: Family, given: Mapping[str, Any], head: str | None, changes: Fields) -> Any:
    fields = {**family.defaults, **given}
    family._check_fixed(fields, family.fixed)
    _check_types(family, given)
    head = head or family._own_head(fields)
    options: Fields = {"head": head, **family._variant}
    if head.endswith("classification"):
        labels = labels_of(fields)
        options |= {"d_output": len(labels) or fields.get("num_labels", 2), "labels": labels}
    known = family.config_class.model_fields
    options, changes = (
        {k: x for k, x in each.items() if k in known} for each in (options, changes)
    )
    try:
        return family.config_class.from_dict(options | family.read_config(fields, head) | changes)
    except InputError as error:  # Name each field as the file does.
        name = functools.partial(family._field_name, fields=given)
        raise InputError(
            re.sub(r"(?m)(?<=^  )\w+(\.\w+)*", lambda m: name(m[0]), str(error))
        ) from None


def labels_of(fields: Mapping[str, Any]) -> list[str]:
    names = fields.get("id2label") or {}
    return [str(names[number]) for number in sorted(names, key=int)]


def _check_types(family: Family, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        kind, description = _TYPES.get(name, (None, ""))
        if kind is not None and not _is_a(kind, value):
            raise InputError(f"{name} is {value!r:.80}, but expected {description}.")
        limit = _MAX_LAYERS if "layer" in name else _MAX_SIZE
        is_size = name in family.fields or name in family._aliases
        if is_size and type(value) is int and value > limit:
            raise InputError(f"{name} is {value}, but the limit is {limit:,}.")


def _is_a(kind: Any, value: Any) -> bool:
    try:
        _adapter(kind).validate_python(value, strict=True)
    except pydantic.ValidationError:
        return False
    return True


_adapter = functools.cache(pydantic.TypeAdapter)


def stated_head(family: Family, fields: Mapping[str, Any]) -> str | None:
    """Return the head that the fields name, unless it is one that the family lacks."""
    name, *_ = fields.get("architectures") or list(family.architectures)
    return family.architectures.get(name)


def written_fields(family: Family, config: Config) -> Fields:
    """Return the whole config.json of a model that came with none."""
    head = head_of(family, config)
    architecture = next(name for name, each in family.architectures.items() if each == head)
    fields: Fields = {"model_type": family.model_type, "architectures": [architecture]}
    if head.endswith("classification"):
        numbered = (f"LABEL_{number}" for number in range(vars(config)["d_output"]))
        fields |= family._label_fields(getattr(config, "labels", ()) or list(numbered))
    return dict(json.loads(json.dumps(fields | family.write_config(config))))


def updated_fields(family: Family, given: Mapping[str, Any], loaded: Any, config: Any) -> Fields:
    """Return `given`, from which `loaded` was read, with the changes that led to `config`."""
    fields, now = dict(given), written_fields(family, config)
    has_same_head = stated_head(family, given) == head_of(family, config)
    if not has_same_head:
        fields["architectures"] = now["architectures"]
    if not has_same_head or getattr(loaded, "d_output", 0) != getattr(config, "d_output", 0):
        fields = without_labels(fields) | {k: x for k, x in now.items() if k in LABEL_FIELDS}
    elif getattr(config, "labels", None) == ():  # Not knowing their names does not change them.
        loaded = loaded.replace(labels=())
    before = written_fields(family, loaded)
    fields = {k: x for k, x in fields.items() if k in now or k not in before}
    changed = {k: x for k, x in now.items() if k not in before or before[k] != x}
    if not changed and before.keys() == now.keys():
        return fields
    if isinstance(text := changed.get("text_config"), dict):  # Its other fields stay, too.
        news = {k: x for k, x in text.items() if before["text_config"].get(k) != x}
        changed["text_config"] = fields["text_config"] | news
    whole = {
        k: x for k, x in now.items() if k not in ("model_type", "architectures", *LABEL_FIELDS)
    }
    found = written_fields(family, read_config(family, fields | changed, None, {}))
    if all(found.get(k) == x for k, x in whole.items() if k != "eos_token_id" or k in changed):
        return fields | changed
    # Another name for a changed field outranks it, or another field's default follows it.
    return {k: x for k, x in fields.items() if k not in family._aliases} | changed | whole


def without_labels(fields: Mapping[str, Any]) -> Fields:
    return {name: x for name, x in fields.items() if name not in LABEL_FIELDS}
