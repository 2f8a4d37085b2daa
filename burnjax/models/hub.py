"""Loading pretrained models: from the Hugging Face Hub, or from a folder laid out like it."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from os import PathLike
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from burnjax import store
from burnjax._utils.checks import check_choice, integer
from burnjax._utils.files import parse_errors
from burnjax._utils.hub_files import VOCABULARY_FILES, Files, files_of
from burnjax._utils.logging import logger
from burnjax.core import InputError, Module, Param
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule
from burnjax.core.records import Record
from burnjax.core.scope import check_key
from burnjax.models.family import Family, Fields, family_for, renamed
from burnjax.models.generation_config import with_generation_config
from burnjax.store._internal import TensorSpec, filled, plan_with, tensor_specs

if TYPE_CHECKING:
    from burnjax.data._internal import PretrainedTokenizer

_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def from_pretrained(
    name_or_folder: str | PathLike[str],
    *,
    revision: str | None = None,
    num_labels: int | None = None,
    dtype: DTypeLike | None = None,
    key: Array | None = None,
    head: str | None = None,
) -> Any:
    """Return a pretrained model in inference mode, with the head that its `config.json` names.

    Args:
        name_or_folder: A name such as `"google-bert/bert-base-uncased"` is downloaded into Hugging
            Face's cache, and needs the extra `burnjax[hub]`. A folder holds `config.json` and the
            weights.
        revision: A branch, tag or commit on the Hub.
        num_labels: Gives the model a new classifier with so many outputs.
        dtype: That of the weights. By default float32, whatever the file has.
        key: Draws the new classifier. By default, `jax.random.key(0)`.
        head: Another head: `"none"`, `"masked_lm"`, `"causal_lm"`, `"sequence_classification"` or
            `"token_classification"`. Without `num_labels`, the file must hold its weights.

    Raises:
        InputError: The family is unknown, the config has an option that would change the model
            and is not supported, or the weights do not fit the config.
    """
    if num_labels is not None:
        num_labels = integer("from_pretrained", "num_labels", num_labels, minimum=1)
        check_key(key := jax.random.key(0) if key is None else key, "from_pretrained")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(
            f"from_pretrained got dtype={jnp.dtype(dtype)}, but expected a float dtype. For 8 or "
            "4 bits, pass the model to nn.quantize."
        )
    source = find_pretrained(name_or_folder, revision)
    config = source.config(head, num_labels)
    return source.load(config, dtype, key if num_labels else None).valid()


def find_pretrained(
    name_or_folder: str | PathLike[str], revision: str | None = None
) -> "Pretrained":
    """Read the config, and fetch nothing else yet."""
    files = files_of(name_or_folder, revision)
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

    def config(self, head: str | None = None, num_labels: int | None = None) -> Any:
        heads = list(dict.fromkeys(self.family.architectures.values()))
        if head is not None:
            check_choice(f"A {self.family.model_type} model", "head", head, heads)
        if num_labels is not None:
            classifiers = [x for x in heads if x.endswith("classification") and head in (None, x)]
            if not classifiers:
                what = f"the head {head!r}" if head else f"a {self.family.model_type} model"
                raise ValueError(f"from_pretrained got num_labels, but {what} has no classifier.")
            head = classifiers[0]
        new = self._new_classifier(num_labels) if num_labels else {}
        with _explained(self.files):
            config = read_config(self.family, self.fields, head, new)
        return with_generation_config(config, self.files, self.fields)

    def _new_classifier(self, num_labels: int) -> Fields:
        """The options with which it needs no mask for a padded batch."""
        options: Fields = {"d_output": num_labels, "labels": ()}
        if "pad_token" in self.family.config_class.model_fields:
            pad = self.pad_token()
            options |= {} if pad is None else self.family.padding_options(pad)
        return options

    def load(self, config: Any, dtype: DTypeLike | None = None, key: Array | None = None) -> Module:
        """With a `key`, the head is new. So is a pooler that the file lacks."""
        family, path = self.family, self.files.weights()
        tensors = _normalized(family, store.read(path))
        config = family._fitted(config, tensors)
        model = _blank(config, dtype)
        specs = file_specs(family, config, model, prefix="")
        known = {spec.name for spec in specs}
        for name in [x for x in tensors if x not in known and _matches(x, family.ignored)]:
            del tensors[name]
        new = [
            id
            for spec in (specs if key is not None else ())
            for id in spec.ids
            if id.startswith("head.") or (id.startswith("pooler.") and spec.name not in tensors)
        ]
        plan = plan_with(
            model, specs, {name: x.shape for name, x in tensors.items()}, "pytorch", new
        )
        try:
            if plan.report.problems:
                raise InputError(str(plan.report))
            model = filled(model, plan, tensors)
        except InputError as error:
            raise InputError(f"{path} does not fit its config.json: {error}") from None
        if not new:
            return model
        like = model.params()

        @jax.jit  # So that the other weights are never drawn.
        def draw(key: Array) -> dict[str, Array]:
            params = config.init(key).params()
            return {id: params[id].astype(like[id].dtype) for id in new}

        return FlatModule(model).with_arrays(draw(key))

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
            except InputError as error:  # The weights load all the same.
                logger.warning("%s So the pad token is taken from config.json.", error)
        return self._pad_token_given(tokenizer)

    def _own_tokenizer(self) -> "PretrainedTokenizer":
        from burnjax.data._internal import read_tokenizer  # That module also loads Arrow.

        return read_tokenizer(self.files)

    def _pad_token_given(self, tokenizer: "PretrainedTokenizer | None") -> int | None:
        fields = dict(self.family.defaults) | self.fields
        # transformers may add a pad token for which the model has no embedding.
        known = min(tokenizer.vocab_size, fields.get("vocab_size", math.inf)) if tokenizer else 0
        if tokenizer and tokenizer.pad_token < known and not self.family._has_fixed_pad_token:
            return tokenizer.pad_token
        pad = fields.get("pad_token_id")
        return pad if isinstance(pad, int) and pad >= 0 else None

    def pixel_mean_and_std(self) -> tuple[Any, Any]:
        """What its images were normalized by, for each channel, with pixels from 0 to 1."""
        return self.family._pixel_scaling(self.files, self.fields)


def read_config(family: Family, given: Fields, head: str | None, changes: Fields) -> Any:
    fields = dict(family.defaults) | given
    family._check_fixed(fields, family.fixed)
    head = head or family._own_head(fields)
    options: Fields = {"head": head, **family._variant}
    if head.endswith("classification"):
        names = fields.get("id2label") or {}
        labels = [str(names[number]) for number in sorted(names, key=int)]
        options |= {"d_output": len(labels) or fields.get("num_labels", 2), "labels": labels}
    known = family.config_class.model_fields
    options, changes = (
        {k: x for k, x in each.items() if k in known} for each in (options, changes)
    )
    try:
        return family.config_class.from_dict(options | family.read_config(fields, head) | changes)
    except InputError as error:  # Name each field as the file does.
        theirs = {ours: name for name, ours in family.fields.items()}
        raise InputError(
            re.sub(r"(?m)(?<=^  )\w+", lambda m: theirs.get(m[0], m[0]), str(error))
        ) from None


def file_specs(family: Family, config: Any, model: Module, prefix: str) -> list[TensorSpec]:
    """List the model's tensors under the file's names."""
    body, head = family.weight_map(config), family.head_weights.get(head_of(family, config), {})
    specs = []
    for spec in tensor_specs(model, "pytorch"):
        if (name := renamed(spec.name, head)) is None:
            if (name := renamed(spec.name, body)) is None:
                raise ValueError(f"The weight map of {family.model_type} lacks {spec.name!r}.")
            name = prefix + name
        specs.append(dataclasses.replace(spec, name=name))
    return specs


def head_of(family: Family, config: Any) -> str:
    return getattr(config, "head", next(iter(family.architectures.values())))


def is_transposed(family: Family, name: str) -> bool:
    return _matches(name.removeprefix(family.prefix), family.transposed)


def _matches(name: str, patterns: Any) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _normalized(family: Family, tensors: Record) -> Record:
    """Undo what differs between files of one model: the prefix, and older names."""
    found = {}
    for name, tensor in tensors.items():
        for old, new in _OLD_NORM_NAMES.items():
            name = name.replace(old, new)
        found[name.removeprefix(family.prefix)] = (
            tensor.T if is_transposed(family, name) else tensor
        )
    return found


def _blank(config: Any, dtype: DTypeLike | None) -> Module:
    """Return the model with shapes in the place of weights."""
    flat = FlatModule(jax.eval_shape(config.init, jax.random.key(0)))
    dtype = jax.dtypes.canonicalize_dtype(dtype or jnp.float32)
    weights = [leaf for leaf in flat.variables(Param) if is_float(leaf.array)]
    model: Module = flat.with_arrays({x.id: x.array.update(dtype=dtype) for x in weights})
    return model
