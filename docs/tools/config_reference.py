"""The manual's page of config keys: `python -m docs.tools.config_reference > docs/config.md`."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from burnjax import data, models, nn, optim
from burnjax.core import Config
from burnjax.core.config_help import prose
from burnjax.models.families.clip import ClipTextConfig, ClipVisionConfig
from burnjax.models.families.siglip import SiglipEncoderConfig
from burnjax.models.pooling import DenseConfig
from burnjax.run.commands.sweep import Sweep
from burnjax.run.config import optimizer
from burnjax.run.config.data.base import DataSection
from burnjax.run.config.data.chat import Conversations
from burnjax.run.config.data.custom import Custom
from burnjax.run.config.data.sequence_table import SequenceTable
from burnjax.run.config.data.tabular import TableSection
from burnjax.run.config.fine_tuning import Lora, PretrainedOptions, Quantize
from burnjax.run.config.schema import DECIDED_BY_DATA, DEFAULT_KINDS, KINDS, TopLevel, Train

_INTRODUCTION = """# Config keys

<!-- From `python -m docs.tools.config_reference > docs/config.md`. Edit the schema instead. -->

Only `data.kind`, what that kind requires, and `model.kind` or `model.pretrained` must be given. A
path is relative to the config file, or to the shell if it is given with `--set`.
[Runs](runs.md) has the commands."""

_ABOUT = {
    "data": "Every kind has these keys.",
    "model": "Every kind has these keys. `kind` may also name "
    "[a function of your own](runs.md#your-own-code).",
    "optimizer": "`lr` is the schedule's peak. [Optimizers](optimizers.md) compares the kinds.",
    "schedule": "Each climbs to `optimizer.lr` over `warmup_fraction` of the steps.",
}
_COMMON: dict[str, type[Config]] = {"data": DataSection, "model": PretrainedOptions}
_SHARED_KEYS: dict[type[Config], str] = {
    TableSection: "csv",
    Conversations: "chat",
    SequenceTable: "seq2seq",
}
_INNER_TABLES: dict[type[Config], str] = {
    data.Augmentation: "augment",
    Lora: "lora",
    Quantize: "quantize",
    models.GenerationConfig: "generation",
    nn.RopeScaling: "rope scaling",
    models.WhisperGenerationConfig: "whisper generation",
    models.SpecAugmentConfig: "spec_augment",
    models.PoolingConfig: "pooling",
    DenseConfig: "dense",
    ClipTextConfig: "clip text",
    ClipVisionConfig: "clip vision",
    SiglipEncoderConfig: "siglip encoder",
    optimizer.Group: "group",
    optim.ClipByValue: "value clipping",
    optim.ClipByNorm: "norm clipping",
    optim.ClipByGlobalNorm: "global_norm clipping",
    optim.MomentumConfig: "momentum",
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_NOUNS = {"boolean": "true or false", "object": "table"}


def page() -> str:
    return "\n\n".join(filter(None, _parts())) + "\n"


def _parts() -> Iterator[str]:
    yield from (_INTRODUCTION, "## At the top", _table(TopLevel))
    for name, kinds in KINDS.items():
        common = _COMMON.get(name, Config)
        usual = f" The default `kind` is `{DEFAULT_KINDS[name]}`." if name in DEFAULT_KINDS else ""
        yield from (f"## [{name}]", _ABOUT[name] + usual, _table(common))
        own = {"package.module:function": Custom} if name == "data" else {}
        for kind, cls in {**kinds, **own}.items():
            yield from (f'### {name}.kind = "{kind}"', _docstring(cls))
            base = next((x for x in _SHARED_KEYS if issubclass(cls, x)), common)
            if (first := _SHARED_KEYS.get(base, kind)) != kind:
                shared = ", ".join(
                    f"`{x}`" for x in base.model_fields if x not in common.model_fields
                )
                yield f"It has these keys as `{first}` has them: {shared}."
            yield _table(cls, leaving_out=(common if first == kind else base).model_fields)
    yield from ("## [train]", _table(Train), "## [sweep]", _docstring(Sweep), _table(Sweep))
    yield "## Inner tables"
    for cls, title in _INNER_TABLES.items():
        yield from (f"### {title}", _docstring(cls), _table(cls))


def _docstring(cls: type[Config]) -> str:
    """An optimizer's kind takes its formula from the public config that it adapts."""
    adapted = cls.__bases__[1:] if issubclass(cls, optimizer.OptimizerSection) else ()
    return "\n\n".join(filter(None, map(prose, (*adapted, cls))))


def _table(cls: type[Config], leaving_out: Collection[str] = ()) -> str:
    if not (names := [name for name in cls.model_fields if name not in leaving_out]):
        return ""
    schema, fields = cls.model_json_schema()["properties"], cls.model_fields
    rows = [
        [f"`{name}`", _values(schema[name]), _default(cls, name), fields[name].description or ""]
        for name in sorted(names, key=lambda name: not fields[name].is_required())
    ]
    columns = 4 if any(row[3] for row in rows) else 3
    lines = [["Key", "Values", "Default", "Meaning"], ["---"] * 4, *rows]
    return "\n".join(f"| {' | '.join(line[:columns])} |" for line in lines)


def _default(cls: type[Config], name: str) -> str:
    field = cls.model_fields[name]
    if cls in KINDS["model"].values() and name in (*DECIDED_BY_DATA, "max_length", "pad_token"):
        return "from the data"
    if field.is_required():
        return "required"
    if isinstance(field.default, Config):
        pairs = (f"{key} = {json.dumps(value)}" for key, value in field.default)
        return f"`{{ {', '.join(pairs)} }}`"
    return "" if field.default in (None, (), {}) else f"`{json.dumps(field.default)}`"


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_values(each) for each in schema["anyOf"] if each != {"type": "null"})
    if "$ref" in schema:
        return _inner_table(schema["$ref"].rpartition("/")[2])
    if "enum" in schema or "const" in schema:
        return " or ".join(f"`{json.dumps(x)}`" for x in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"list of {len(schema['prefixItems'])} of {_values(schema['prefixItems'][0])}"
    if "items" in schema:
        return f"list of {_values(schema['items'])}"
    bounds = [f" {sign} {schema[key]:,}" for key, sign in _BOUNDS.items() if key in schema]
    return _NOUNS.get(schema["type"], str(schema["type"])) + " and".join(bounds)


def _inner_table(class_name: str) -> str:
    if class_name == optim.WeightDecayConfig.__name__:
        return "number ≥ 0"
    title = next(title for cls, title in _INNER_TABLES.items() if cls.__name__ == class_name)
    return f"[{title}](#{title.replace(' ', '-')})"


if __name__ == "__main__":
    print(page(), end="")
