"""Reading the files of runs that earlier releases wrote, into today's form.

A table's encoder, a tokenizer and a checkpoint have versions of their own, which their packages
read.
"""

import re
from collections.abc import Sequence
from typing import Any

from burnjax.core import Config, InputError
from burnjax.data._internal import DEFAULT_MISSING
from burnjax.run.config import schema
from burnjax.run.config.data.custom import Custom
from burnjax.run.config.fine_tuning import PretrainedOptions
from burnjax.run.config.schema import KINDS, SECTIONS
from burnjax.run.config.types import Toml, dump

PREPROCESSING_VERSION = 4


def preprocessing(stored: Toml, environments: Sequence[Toml] = ()) -> Toml:
    """Return the fields of a `Preprocessing`, given a `preprocessing.json` and the provenance."""
    fields = dict(stored)
    version = fields.pop("version", 1)
    if version not in range(1, PREPROCESSING_VERSION + 1):
        raise InputError(
            f"The run's preprocessing has version {version!r}, but the latest known is "
            f"{PREPROCESSING_VERSION}. Upgrade burnjax."
        )
    if version < 4 and (table := fields.get("table")):  # `NA` was a blank among words too.
        fields["table"] = table | {"file": {"missing": DEFAULT_MISSING} | table.get("file", {})}
    if version < 4:
        fields["variable_length"] = False  # Every text was padded to one length.
        fields["plain_text"] = fields.get("task") == "language_modelling"
        fields["plain_split"] = True
        fields["quantizes_head_alike"] = True
        fields["quantizes_by_division"] = bool(environments) and _jax_of(environments[0]) >= (0, 12)
    if version < 3:
        fields["encoding"] = "cp1252"  # Any text that was not Unicode was read as that.
    if version == 1:
        fields["exact_split_names"] = True
        if fields.get("task") == "classification" and len(fields.get("classes", ())) == 2:
            fields["positive_class"] = fields["classes"][1]
    return fields


def _jax_of(environment: Toml) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", environment.get("versions", {}).get("jax", ""))))


def provenance(stored: Toml) -> Toml:
    """The first release had no native kernels, and did not hash the items that it read."""
    environments = [{"cpu_kernels": "jnp"} | each for each in stored.get("environments", [])]
    return {"items": None, "checks": {}} | stored | {"environments": environments}


def with_stored_defaults(tables: Toml, stored: Toml) -> Toml:
    """Complete the config that resumes a run with the run's own values, where defaults changed."""
    model, kind = tables.get("model"), stored.get("model", {}).get("kind")
    if not isinstance(model, dict) or model.get("kind", kind) != kind:
        return tables  # It is another run's config, and will be refused as that.
    tables = tables | {"model": _with_stored_source(model, stored.get("model", {}))}
    missing = [("data", "missing")] * ("missing" in stored.get("data", {}))  # It was a list.
    for name, key in (*_changed_defaults(stored), *missing):
        if isinstance(table := tables.get(name, {}), dict):
            tables = tables | {name: {key: stored.get(name, {}).get(key)} | table}
    return tables


def _with_stored_source(model: Toml, stored: Toml) -> Toml:
    """A run keeps its commit, wherever the branch is now, and its own way to end a text."""
    if "pretrained" not in stored:
        return model
    is_commit = re.fullmatch(r"[0-9a-f]{40}", str(model.get("revision")))
    if "revision" in stored and not is_commit and model.get("pretrained") == stored["pretrained"]:
        model = model | {"revision": stored["revision"]}
    cls = KINDS["model"].get(stored.get("kind", ""), Config)
    if "generation" in cls.model_fields and "generation" not in stored:
        # Earlier releases took nothing from generation_config.json.
        return {"stop_tokens": stored.get("stop_tokens", []), "generation": None} | model
    return model


def _changed_defaults(stored: Toml) -> list[tuple[str, str]]:
    data, model = stored.get("data", {}), stored.get("model", {})
    if (data.get("kind"), model.get("kind")) == ("csv", "mlp"):
        # The first release had no defaults for tables.
        dropout = [("model", "dropout")] if "dropout" in model else []
        return [("train", "epochs"), ("train", "restore_best"), *dropout]
    if model.get("kind") in ("gpt", "resnet") and "pretrained" in model:
        # These were fine-tuned with the defaults of training from scratch.
        return [("optimizer", "lr"), ("train", "epochs"), ("train", "batch_size")]
    return []


def with_new_keys(resolved: Toml) -> Toml:
    """Pass a stored config through today's schema, which fills in the keys added since."""
    tables = _completed(schema.TopLevel, resolved)
    for name in SECTIONS:
        table = tables.get(name, {})
        for cls in _schemas_of(name, table.get("kind")):
            table = _completed(cls, table)
        tables[name] = table
    return tables


def _schemas_of(name: str, kind: Any) -> list[type[Config]]:
    if name == "train":
        return [schema.Train]
    own = KINDS[name].get(kind, Custom if name == "data" else None)
    return [cls for cls in (own, PretrainedOptions if name == "model" else None) if cls]


def _completed(cls: type[Config], table: Toml) -> Toml:
    try:
        return table | dump(
            cls.from_dict({k: x for k, x in table.items() if k in cls.model_fields})
        )
    except InputError:  # The comparison will name the key that differs.
        return dict(table)
