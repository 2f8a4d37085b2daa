"""Families of pretrained models: how each is read, written, and trained from a config."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, get_args

import numpy as np
from jax import Array

from burnjax._utils.hub_files import Files
from burnjax.core import Config, InputError, Module
from burnjax.core.errors import suggest
from burnjax.core.records import Record

Fields = dict[str, Any]

# Fields of any config.json that would change the model, each with the value that changes nothing.
_NEUTRAL = {"add_cross_attention": False, "pruned_heads": {}, "quantization_config": None}


class Family:
    """How one `model_type` of the Hugging Face Hub is read, written and trained.

    Subclass it or another family, and pass the class to `register_family`. For `save_pretrained`,
    the model keeps its config in a field named `config`.

    Attributes:
        model_type: As in `config.json`.
        config_class: Its `init(key)` builds the model. With several heads, it has the fields
            `head` and `d_output`.
        architectures: The name of each of transformers' classes, with its head. The heads decide
            which data a run can train it on: `"causal_lm"` takes a text,
            `"sequence_classification"` texts with targets, and `"image_classification"` images.
        fields: The name of each field in `config.json`, with that in the config.
        defaults: The values of those that a `config.json` may lack.
        fixed: Fields that would change the model, each with the one value that it takes.
        weights: The model's dotted paths, each with the file's. `{}` stands for a layer's number.
            A path is that of a layer, or a whole name as `store.save(layout="pytorch")` writes it.
            `*` in the file's stands for an expert's number, where the model stacks the experts.
            Layers with the same name are fused in the file, by their outputs, in the model's order.
        head_weights: Likewise for each head.
        prefix: Comes before the names in `weights`, in the file of a model with a head.
        transposed: Globs over the tensors that the file holds transposed.
        ignored: Globs over the tensors that a model may leave unused, such as other heads.
            `save_pretrained` writes them back.
        kind: Its `model.kind` in a run's config. By default, `model_type`. Families with the same
            `config_class` may share a kind, and then train with the settings of the first.
        scratch_options: Defaults for training from scratch, such as sizes that a CPU can train.
        free_options: The options that a run may change in a pretrained model. Its weights fix the
            others.
        reset_options: The options that a run does not take from a pretrained model at all.
        head_layers: The model's fields that `model.freeze = true` trains, and that LoRA and
            quantization leave alone in a classifier.
        learning_rate: The default for fine-tuning all the weights with Adam or AdamW.
        batch_size: The default for fine-tuning.
    """

    model_type: ClassVar[str]
    config_class: ClassVar[type[Config]]
    architectures: ClassVar[Mapping[str, str]]
    fields: ClassVar[Mapping[str, str]] = {}
    defaults: ClassVar[Mapping[str, Any]] = {}
    fixed: ClassVar[Mapping[str, Any]] = {}
    weights: ClassVar[Mapping[str, str]] = {}
    head_weights: ClassVar[Mapping[str, Mapping[str, str]]] = {}
    prefix: ClassVar[str] = ""
    transposed: ClassVar[Sequence[str]] = ()
    ignored: ClassVar[Sequence[str]] = ()

    kind: ClassVar[str]
    scratch_options: ClassVar[Mapping[str, Any]] = {}
    free_options: ClassVar[Sequence[str]] = (
        *("dropout", "attention_dropout", "classifier_dropout"),
        *("pad_token", "stop_tokens", "generation"),
    )
    reset_options: ClassVar[Sequence[str]] = ("head", "d_output", "labels", "pooling")
    head_layers: ClassVar[Sequence[str]] = ("head", "pooling")
    learning_rate: ClassVar[float] = 5e-5
    batch_size: ClassVar[int] = 16

    _has_fixed_pad_token: ClassVar[bool] = False
    _uses_image_processor: ClassVar[bool] = False  # Or else a run resizes each whole image.
    _aliases: ClassVar[Mapping[str, str]] = {}  # Names in config.json that outrank those given.
    _buffers: ClassVar[Sequence[str]] = ()  # Of `ignored`, what transformers too only computes.
    # Parts of names in the file, each with what transformers renames it to on loading.
    _renamed_modules: ClassVar[Mapping[str, str]] = {}
    _split_modules: ClassVar[Sequence[str]] = ()  # Globs over the tensors that it takes apart.
    _gguf: ClassVar[Any] = None  # A `gguf.Architecture`. A subclass does not inherit it.
    _towers: ClassVar[Sequence[str]] = ()  # Like `ignored`, but they also stay under another head.
    _other_prefixes: ClassVar[Sequence[str]] = ()  # What files have instead of `prefix`.
    _renames: ClassVar[Mapping[str, str]] = {}  # Parts of names in older files, with today's.
    _float32_weights: ClassVar[Sequence[str]] = ()  # The ids that float16 leaves in float32.
    # The options that count layers, each with how those layers' names begin in the file.
    _layer_counts: ClassVar[Mapping[str, str]] = {"n_layers": ""}
    _pixel_mean: ClassVar[Sequence[float]] = (0.485, 0.456, 0.406)
    _pixel_std: ClassVar[Sequence[float]] = (0.229, 0.224, 0.225)

    def __init_subclass__(cls) -> None:
        # With an inherited kind, a new family would train as its base.
        if "model_type" in vars(cls) and "kind" not in vars(cls):
            cls.kind = cls.model_type

    def read_config(self, fields: Fields, head: str) -> Fields:
        """Return the config's options, but for the head's. `fields` has the defaults filled in."""
        return {ours: fields[theirs] for theirs, ours in self.fields.items()}

    def write_config(self, config: Any) -> Fields:
        """Undo `read_config`."""
        return {theirs: getattr(config, ours) for theirs, ours in self.fields.items()}

    def weight_map(self, config: Any) -> Mapping[str, str]:
        """Return `weights`, for a family whose names depend on the config."""
        return self.weights

    def padding_options(self, pad_token: int) -> Fields:
        """Return the options with which a classifier ignores `pad_token` without a mask."""
        return {"pad_token": pad_token}

    def max_length(self, config: Any) -> int | None:
        """Return the most tokens that a row may have, if there is a limit."""
        return None

    def initial_model(
        self, load: Callable[..., Module], pretrained: Any, config: Any, key: Array
    ) -> Module:
        """Return the model from which fine-tuning starts.

        Args:
            load: `load(config)` builds a model with the pretrained weights, and
                `load(config, key=key)` draws its head anew.
            pretrained: The config of those weights.
            config: The run's config, which fits its data.
            key: Draws what is new.
        """
        return load(config, key=key if getattr(config, "d_output", None) else None)

    @property
    def _variant(self) -> Fields:
        """The `model_type` option of a config that has one: this family's, or else its base's."""
        field = self.config_class.model_fields.get("model_type")
        choices = get_args(field.annotation) if field else ()
        names = (vars(cls).get("model_type") for cls in type(self).__mro__)
        return next(({"model_type": name} for name in names if name in choices), {})

    def _check_fixed(self, fields: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        for name, value in {**_NEUTRAL, **fixed}.items():
            if fields.get(name) not in (None, value):
                model = self.config_class.__name__.removesuffix("Config")
                raise InputError(
                    f"it has {name}={fields[name]!r}, but {model} has only {value!r}. Build that "
                    "model from layers, and use store.load."
                )

    def _own_head(self, fields: Fields) -> str:
        """Return the head that a config.json names, which by default is the first."""
        name, *_ = fields.get("architectures") or list(self.architectures)
        if name not in self.architectures:
            raise InputError(
                f"its architecture is {name}, but expected {' or '.join(self.architectures)}. To "
                "use its other weights, pass num_labels or head."
            )
        return self.architectures[name]

    def _config_of(self, model: Module) -> Any:
        """Return the config of a model of this family, or None."""
        config = getattr(model, "config", None)
        is_own = all(getattr(config, name, None) == x for name, x in self._variant.items())
        return config if isinstance(config, self.config_class) and is_own else None

    def _with_aliases_applied(self, fields: Fields) -> Fields:
        return fields | {name: fields[x] for x, name in self._aliases.items() if x in fields}

    def _field_name(self, option: str, fields: Mapping[str, Any]) -> str:
        """Return what a config.json with these fields calls an option of the config."""
        option, dot, inner = option.partition(".")
        name = next((theirs for theirs, ours in self.fields.items() if ours == option), option)
        aliases = (x for x, same in self._aliases.items() if same == name and x in fields)
        return next(aliases, name) + dot + inner

    def _label_fields(self, labels: Sequence[str]) -> Fields:
        return label_fields(labels)

    def _resolve_copies(self, config: Any, tensors: Record) -> None:
        """Of a tensor that files hold under either of two names, leave the weight map's."""

    def _copies(self, config: Any) -> Mapping[str, str]:
        """Return the further names that transformers needs, each with the weight map's."""
        return {}

    def _pixel_scaling(self, files: Files, fields: Fields) -> tuple[Any, Any]:
        """Return the mean and standard deviation of each channel, for pixels from 0 to 1."""
        given = files.image_processor()
        mean, std = (
            given.get("image_mean", self._pixel_mean),
            given.get("image_std", self._pixel_std),
        )
        mean, std = (mean, std) if given.get("do_normalize", True) else (0.0, 1.0)
        white = 255 * (given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1)
        return np.atleast_1d(mean) / white, np.atleast_1d(std) / white


FAMILIES: dict[str, Family] = {}


def register_family(family: type[Family]) -> type[Family]:
    """Let `from_pretrained`, `save_pretrained` and runs handle a `Family`. Works as a decorator.

    It replaces any earlier family of the same `model_type`.
    """
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise TypeError(f"register_family got {family!r}, but expected a subclass of Family.")
    for name in ("model_type", "config_class", "architectures"):
        if not getattr(family, name, None):
            raise TypeError(f"{family.__name__} lacks {name}, which every family needs.")
    FAMILIES.pop(family.model_type, None)
    FAMILIES[family.model_type] = family()
    return family


def family_for(fields: Mapping[str, Any]) -> Family:
    """timm's files name an architecture, and no model type."""
    name = fields.get("model_type") or fields.get("architecture")
    if fields.get("model_type") in (None, "timm_wrapper") and "architecture" in fields:
        return FAMILIES["timm"]
    if not isinstance(name, str):
        raise InputError(f"its model_type is {name!r:.80}, but expected a name such as 'bert'.")
    if name not in FAMILIES:
        raise InputError(
            f"it is a {name!r} model, which burnjax lacks. {suggest(name, FAMILIES)} Others can "
            "be added with models.register_family."
        )
    return FAMILIES[name]


def head_of(family: Family, config: Any) -> str:
    return getattr(config, "head", next(iter(family.architectures.values())))


def label_fields(labels: Sequence[str]) -> Fields:
    return {
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "label2id": {label: number for number, label in enumerate(labels)},
    }


def renamed(name: str, weight_map: Mapping[str, str]) -> str | None:
    """Return a tensor's name in the file, if the map has it."""
    for ours, theirs in weight_map.items():
        if match := re.fullmatch(re.escape(ours).replace(r"\{\}", r"(\d+)") + r"(\.\w+|)", name):
            *numbers, rest = match.groups()
            return theirs.format(*numbers) + rest
    return None


def token_fields(fields: Fields) -> Fields:
    """Read the special tokens of a language model's config.json."""
    stops, pad = fields.get("eos_token_id"), fields.get("pad_token_id")
    return {
        "stop_tokens": [stops] if isinstance(stops, int) else stops or (),
        "pad_token": None if pad is None or pad < 0 else pad,
    }


def written_token_fields(config: Any) -> Fields:
    stops = list(config.stop_tokens)
    return {
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": config.pad_token,
    }


def classifier_dropout(fields: Fields) -> float:
    """Read the rate before a decoder's token classifier."""
    rates = (fields.get(name) for name in ("classifier_dropout", "hidden_dropout"))
    return next((rate for rate in rates if rate is not None), 0.1)
