"""Loading pretrained models: from the Hugging Face Hub, or from a folder laid out like it."""

import contextlib
import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from burnjax import train
from burnjax._utils.checks import check_choice, integer
from burnjax._utils.files import parse_errors
from burnjax._utils.hub_files import VOCABULARY_FILES, Files, files_of
from burnjax.core import InputError, Module
from burnjax.core.records import Record
from burnjax.core.scope import check_key
from burnjax.models.assets import GENERATION_CONFIG, MODULES, overlaid, read_assets
from burnjax.models.config_json import (
    LABEL_FIELDS,
    labels_of,
    read_config,
    stated_head,
    without_labels,
    written_fields,
)
from burnjax.models.embedder import EmbedderConfig
from burnjax.models.family import Family, Fields, family_for, head_of
from burnjax.models.generation_config import with_generation_config
from burnjax.models.origin import Base, Origin, origin_of, with_origin
from burnjax.models.peft.config import ADAPTER_CONFIG, AdapterConfig
from burnjax.models.peft.reading import Adapter
from burnjax.models.pooling import PoolingConfig, PoolingMode
from burnjax.models.sentence_transformers import (
    read_pooling,
    reader_of,
    supported_pooling,
    with_pooling,
)
from burnjax.models.weights import Weights, matches
from burnjax.train._internal import MeshLike, make_mesh

if TYPE_CHECKING:
    from burnjax.data._internal import PretrainedTokenizer


def from_pretrained(
    name_or_folder: str | PathLike[str],
    *,
    revision: str | None = None,
    num_labels: int | None = None,
    dtype: DTypeLike | None = None,
    key: Array | None = None,
    head: str | None = None,
    pooling: PoolingMode | PoolingConfig | None = None,
    trust_code: bool = False,
    base: str | PathLike[str] | None = None,
    mesh: MeshLike | None = None,
) -> Any:
    """Return a pretrained model in inference mode, with the head that its `config.json` names.

    The model keeps its tokenizer's files and all else that it came with, for `save_pretrained`.

    Args:
        name_or_folder: A name such as `"google-bert/bert-base-uncased"` is downloaded into Hugging
            Face's cache, and needs the extra `burnjax[hub]`. A folder holds `config.json` and the
            weights, or is that of a finished run. A PEFT adapter gives its base model, frozen, with
            the adapter on it.
        revision: A branch, tag or commit on the Hub.
        num_labels: Gives the model a new classifier with so many outputs, unless it has a trained
            one of that size.
        dtype: That of the weights. By default float32, whatever the file has.
        key: Draws the new classifier. By default, `jax.random.key(0)`.
        head: Another head: `"none"`, `"masked_lm"`, `"causal_lm"`, `"sequence_classification"` or
            `"token_classification"`. Without `num_labels`, the file must hold its weights.
        pooling: How `embed` pools a text model's hidden states, such as `"mean"`. By default, as
            a folder of sentence-transformers says.
        trust_code: Whether to run the Python code that a run names as its model or its family.
            No code from the Hub ever runs.
        base: For an adapter, the name or folder of its base model, in place of the one it names.
        mesh: Loads the model as `train.shard` would split it. Each process reads only its own
            shards of a safetensors file.

    Raises:
        InputError: The family is unknown, the config has an option that would change the model
            and is not supported, or the weights do not fit the config.
    """
    mesh = None if mesh is None else make_mesh(mesh)  # Before a key makes JAX count its devices.
    if num_labels is not None:
        num_labels = integer("from_pretrained", "num_labels", num_labels, minimum=1)
        check_key(key := jax.random.key(0) if key is None else key, "from_pretrained")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(
            f"from_pretrained got dtype={jnp.dtype(dtype)}, but expected a float dtype. For 8 or "
            "4 bits, pass the model to nn.quantize."
        )
    if holds_run(Path(name_or_folder)) and base is None:
        # The one import against the layers: only `run` can build a run's model from its config.
        from burnjax.run.pretrained import model_of_run

        changes: dict[str, Any] = {
            "num_labels": num_labels,
            "dtype": dtype,
            "key": key,
            "head": head,
        }
        changes |= {"pooling": pooling, "mesh": mesh}
        return model_of_run(Path(name_or_folder), trust_code, changes)
    source = find_pretrained(name_or_folder, revision, base).on(mesh)
    model = _loaded(source, num_labels, dtype, key, head, pooling).valid()
    return model if mesh is None else train.shard(model, mesh)  # Adapters and a new head too.


def _loaded(
    source: "Pretrained",
    num_labels: int | None,
    dtype: DTypeLike | None,
    key: Array | None,
    head: str | None,
    pooling: PoolingMode | PoolingConfig | None,
) -> Module:
    if source.adapter is not None:
        own = head or source.adapter.head
        if size := source.adapter.num_labels(own or stated_head(source.family, source.fields)):
            return source.with_trained_classifier(own, num_labels or size, dtype)
        head = head if num_labels else own
    config = source.config(head, num_labels)
    config = config if pooling is None else config.replace(pooling=pooling)
    if num_labels is None:
        return source.load(config, dtype)
    if source.has_trained_head(config):
        return source.load(_with_labels(config, labels_of(source.fields)), dtype)
    return source.load(config, dtype, key)


def holds_run(folder: Path) -> bool:
    names = ("summary.json", "config.toml", "config.json")
    return [os.path.isfile(folder / name) for name in names] == [True, True, False]  # noqa: PTH113


def _with_labels(config: Any, labels: list[str]) -> Any:
    return config.replace(labels=labels) if hasattr(config, "labels") else config


def find_pretrained(
    name_or_folder: str | PathLike[str],
    revision: str | None = None,
    base: str | PathLike[str] | None = None,
) -> "Pretrained":
    """Read the config, and fetch nothing else yet."""
    if holds_run(Path(name_or_folder)):
        raise InputError(
            f"{name_or_folder} is a run. For a pretrained model's folder, run `burnjax export "
            f"{name_or_folder} --format hub`."
        )
    files = files_of(name_or_folder, revision)
    if files.optional(ADAPTER_CONFIG):
        return _under_adapter(files, base)
    if base is not None:
        raise InputError(f"Got a base model, but {files.folder} has no PEFT adapter to put on it.")
    return _described_by(files)


def _under_adapter(files: Files, base: str | PathLike[str] | None) -> "Pretrained":
    config, has = AdapterConfig.read(files), f"{files.folder} has a PEFT adapter"
    advice = "Give the base model's name or folder as base, or as --base."
    if base is None and not config.base_model_name_or_path:
        raise InputError(f"{has} that names no base model. {advice}")
    name = base or str(config.base_model_name_or_path)
    try:
        base_files = files_of(name, config.revision if base is None else None)
        if base is None and base_files.optional(ADAPTER_CONFIG):  # It may be merged already.
            raise InputError(f"{name} has an adapter too.")
        source = _described_by(base_files)
    except InputError as error:
        raise InputError(f"{has}, whose base model cannot be used. {error} {advice}") from None
    return dataclasses.replace(source, adapter=Adapter(files, config, source.family))


def _described_by(files: Files) -> "Pretrained":
    path = files.first_of("config.json")
    with parse_errors(path, "the config of a model"):
        fields = dict(json.loads(path.read_bytes()))
    with _explained(files):
        return Pretrained(files, family_for(fields), fields)


@contextlib.contextmanager
def _explained(files: Files) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        reason = f"it lacks {error}." if isinstance(error, KeyError) else error
        raise InputError(f"Cannot use the config.json of {files.folder}: {reason}") from None


@dataclasses.dataclass(frozen=True)
class Pretrained:
    files: Files
    family: Family
    fields: Fields  # Its config.json.
    adapter: Adapter | None = None  # Then the others are those of its base model.
    mesh: Mesh | None = None  # To load onto.

    @property
    def commit(self) -> str | None:
        """That of the repository which was asked for."""
        return (self.adapter or self).files.commit

    def on(self, mesh: Mesh | None) -> "Pretrained":
        """Hand over any weights that have been read, so that they are held once."""
        moved = dataclasses.replace(self, mesh=mesh)
        if weights := vars(self).pop("_weights", None):
            vars(moved)["_weights"] = weights
        return moved

    def _files_with(self, *names: str) -> Files:
        """An adapter's tokenizer, generation config and pooling outrank its base model's."""
        if self.adapter is not None and any(map(self.adapter.files.optional, names)):
            return self.adapter.files
        return self.files

    def config(self, head: str | None = None, num_labels: int | None = None) -> Any:
        heads = list(dict.fromkeys(self.family.architectures.values()))
        if head is not None:
            check_choice(f"A {self.family.model_type} model", "head", head, heads)
        if num_labels is not None:
            classifiers = [x for x in heads if x.endswith("classification") and head in (None, x)]
            if not classifiers:
                what = f"the head {head!r}" if head else f"a {self.family.model_type} model"
                raise ValueError(f"from_pretrained got num_labels, but {what} has no classifier.")
            with _explained(self.files):
                own = stated_head(self.family, self.fields)
            head = own if own in classifiers else classifiers[0]
        new = self._new_classifier(num_labels) if num_labels else {}
        with _explained(self.files):
            config = read_config(self.family, self.fields, head, new)
        if isinstance(config, EmbedderConfig) and getattr(config, "d_output", None) is None:
            config = config.replace(pooling=supported_pooling(reader_of(self._files_with(MODULES))))
        return with_generation_config(config, self._files_with(GENERATION_CONFIG), self.fields)

    def pooling(self) -> PoolingConfig:
        """Return the folder's, or else that with which sentence-transformers would start."""
        is_causal = "causal_lm" in self.family.architectures.values()
        usual = PoolingConfig(modes=("lasttoken" if is_causal else "mean",))
        return read_pooling(reader_of(self._files_with(MODULES))) or usual

    def _new_classifier(self, num_labels: int) -> Fields:
        """The options with which it needs no mask for a padded batch."""
        options: Fields = {"d_output": num_labels, "labels": ()}
        if "pad_token" in self.family.config_class.model_fields:
            pad = self.pad_token()
            options |= {} if pad is None else self.family.padding_options(pad)
        return options

    @functools.cached_property
    def _weights(self) -> Weights:
        return Weights.read(self.family, self.fields, self.files.weights())

    def fitted(self, config: Any) -> Any:
        """Return the config with what only the weights can tell."""
        config = self._weights.fitted(config)
        is_untied = self.adapter is not None and self.adapter.unties(config)
        return config.replace(tie_embeddings=False) if is_untied else config

    def with_trained_classifier(
        self, head: str | None, num_labels: int, dtype: DTypeLike | None
    ) -> Module:
        """Load the model with its adapter's classifier, and the labels that go with that."""
        assert self.adapter is not None
        config, labelled = self.config(head, num_labels), self.adapter.label_fields
        if self.has_trained_head(config):
            config, key = _with_labels(config, labels_of(labelled) or labels_of(self.fields)), None
        else:
            config, key = _with_labels(config, labels_of(labelled)), jax.random.key(0)
        model = self.load(config, dtype, key)
        origin = origin_of(model) or Origin()
        return with_origin(model, origin.replace(fields={**origin.fields, **labelled}))

    def has_trained_head(self, config: Any) -> bool:
        """Whether the file holds a classifier of the config's kind and size."""
        if stated_head(self.family, self.fields) != head_of(self.family, config):
            return False
        weight = self._weights.named(config, "head.weight")
        return weight is not None and weight.shape[:1] == (config.d_output,)

    def head_for(self, config: Any, classes: Sequence[str], problem_type: str) -> Record:
        """Return the trained classifier's tensors in the order of `classes`, if it has those."""
        labels = labels_of(self.fields) or self.fields.get("label_names")
        labels = labels or [f"LABEL_{number}" for number in range(len(classes))]
        own, wanted = (
            [str(x).casefold().removeprefix("label_") for x in y] for y in (labels, classes)
        )
        if (
            (self.fields.get("problem_type") or "single_label_classification") != problem_type
            or not (classes and sorted(own) == sorted(set(wanted)) == sorted(wanted))
            or not self.has_trained_head(config)
        ):
            return {}
        order = [own.index(name) for name in wanted]
        tensors = {name: self._weights.named(config, f"head.{name}") for name in ("weight", "bias")}
        return {name: x[order] for name, x in tensors.items() if x is not None}

    def load(
        self,
        config: Any,
        dtype: DTypeLike | None = None,
        key: Array | None = None,
    ) -> Module:
        """With a `key`, the head is new. So is a pooler that the file lacks."""
        if isinstance(config, EmbedderConfig) and config.pooling is not None:
            model = self.load(config.replace(pooling=None), dtype, key)
            return with_pooling(model, config.pooling, self._files_with(MODULES), key)
        config, weights, assets = self.fitted(config), self._weights, read_assets(self.files)
        del vars(self)["_weights"]  # The model takes them.
        base, own_dtype = Base.of(self.files, weights.tensors), weights.dtype
        if self.adapter is not None:
            self.adapter.untie(config, weights.tensors)
            assets = overlaid(assets, read_assets(self.adapter.files))
        model, unused, new = weights.into_model(config, dtype, key, self.mesh)
        if self.adapter is not None:
            model = self.adapter.applied(model, config, new)
        origin = Origin(
            self.fields,
            assets,
            unused,
            weights.prefix,
            own_dtype if dtype is None or jnp.dtype(dtype).name == own_dtype else None,
            tuple(new),
            base,
            had_adapter=self.adapter is not None,
        )
        if stated_head(self.family, self.fields) != head_of(self.family, config):
            origin = self._for_another_head(origin, config)
        elif new:
            origin = origin.replace(fields=self._relabelled(config))
        return model if self._adds_nothing(origin, config) else with_origin(model, origin)

    def _relabelled(self, config: Any) -> Fields:
        own = written_fields(self.family, config)
        names = (*LABEL_FIELDS, "num_classes", *["architectures"] * ("model_type" in self.fields))
        return without_labels(self.fields) | {k: x for k, x in own.items() if k in names}

    def _for_another_head(self, origin: Origin, config: Any) -> Origin:
        """The old head's tensors go. A pooler is a part of transformers' models without a head."""
        if towers := {k: x for k, x in origin.tensors.items() if matches(k, self.family._towers)}:
            return origin.replace(fields=self._relabelled(config), tensors=towers)
        is_bare, prefix = head_of(self.family, config) == "none", self.family.prefix
        tensors = {name.removeprefix(prefix): x for name, x in origin.tensors.items()}
        pooler = {name: x for name, x in tensors.items() if is_bare and name.startswith("pooler.")}
        fields = self._relabelled(config)
        return origin.replace(fields=fields, tensors=pooler, prefix="" if is_bare else prefix)

    def _adds_nothing(self, origin: Origin, config: Any) -> bool:
        """A model that was built here and saved then comes back as the same pytree."""
        if origin.assets or origin.tensors or origin.new_ids or self.adapter:
            return False
        return self.fields == written_fields(self.family, config) | {"dtype": "float32"}

    def tokenizer(self) -> "PretrainedTokenizer":
        """Without a pad token of its own, it pads with the config's, or else with a stop token."""
        tokenizer = self._own_tokenizer()
        if (pad := self._pad_token_given(tokenizer)) is None:
            config = self.config(next(iter(self.family.architectures.values())))
            stops = (x for x in getattr(config, "stop_tokens", ()) if x < tokenizer.vocab_size)
            pad = min(stops, default=None)
        return tokenizer.with_pad_token(pad)

    def pad_token(self) -> int | None:
        """The tokenizer's, since some configs name another token than it pads with."""
        tokenizer = None
        if not self.family._has_fixed_pad_token and any(map(self.files.optional, VOCABULARY_FILES)):
            try:
                tokenizer = self._own_tokenizer()
            except InputError as error:  # The weights need no transformers.
                if name := self._name_of_pad_token():
                    return self._id_of_added_token(name, error)
        return self._pad_token_given(tokenizer)

    def _name_of_pad_token(self) -> str | None:
        names = ("tokenizer_config.json", "special_tokens_map.json")
        given = next(filter(None, (self.files.settings(x).get("pad_token") for x in names)), None)
        return given.get("content") if isinstance(given, dict) else given

    def _id_of_added_token(self, name: str, error: InputError) -> int:
        numbered = self.files.settings("tokenizer_config.json").get("added_tokens_decoder", {})
        listed = self.files.settings("tokenizer.json").get("added_tokens", ())
        with parse_errors(self.files.folder, "a tokenizer"):
            for id, token in (*numbered.items(), *((x["id"], x) for x in listed)):
                if token["content"] == name:
                    return int(id)
        raise InputError(f"A classifier needs the id of the pad token {name!r}. {error}")

    def _own_tokenizer(self) -> "PretrainedTokenizer":
        from burnjax.data._internal import read_tokenizer  # That module also loads Arrow.

        return read_tokenizer(self._files_with(*VOCABULARY_FILES))

    def _pad_token_given(self, tokenizer: "PretrainedTokenizer | None") -> int | None:
        fields = dict(self.family.defaults) | self.fields | (self.fields.get("text_config") or {})
        # transformers may add a pad token for which the model has no embedding.
        known = min(tokenizer.vocab_size, fields.get("vocab_size", math.inf)) if tokenizer else 0
        if tokenizer and tokenizer.pad_token < known and not self.family._has_fixed_pad_token:
            return tokenizer.pad_token
        pad = fields.get("pad_token_id")
        return pad if isinstance(pad, int) and pad >= 0 else None

    def pixel_mean_and_std(self) -> tuple[Any, Any]:
        """What its images were normalized by, for each channel, with pixels from 0 to 1."""
        return self.family._pixel_scaling(self.files, self.fields)
