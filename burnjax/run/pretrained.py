"""A finished run as a pretrained model, which gives the run's answers in transformers too."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from burnjax import models, nn
from burnjax._utils.logging import logger
from burnjax.core import InputError, Param, replace_at
from burnjax.core.param import value_of
from burnjax.models._internal import (
    Base,
    Origin,
    family_and_config,
    find_pretrained,
    origin_of,
    token_fields,
    with_origin,
)
from burnjax.run import plugins, run_dir
from burnjax.run.origin import output_names, refuse_linked_assets, stored_origin, with_run_origin
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.trained import Trained, load_run

_LUMA = (0.299, 0.587, 0.114)  # The shares of red, green and blue in the grey that a run reads.


def model_of_run(run: Path, trust_code: bool, options: dict[str, Any]) -> Any:
    """Return what `models.from_pretrained` does for a run, with those options."""
    is_changed = any(value is not None for value in options.values())
    with plugins.command_scope(trust_code=trust_code):
        trained = load_run(run, to_save=is_changed)
        model = _as_pretrained(run, _to_save(trained) if is_changed else _merged(trained))
    if not is_changed:
        return model
    with tempfile.TemporaryDirectory() as folder:
        models.save_pretrained(model, folder)
        return models.from_pretrained(folder, **options)


def export_folder(run: Path, trained: Trained, folder: Path) -> None:
    with _exporting(run, "hub"):
        models.save_pretrained(_for_transformers(run, _to_save(trained)), folder)


def export_adapter(run: Path, trained: Trained, folder: Path) -> None:
    start = trained.config.model.start
    with _exporting(run, "peft"):
        if start.lora is None or start.pretrained is None:
            raise ValueError("It needs model.pretrained and model.lora. Export with --format hub.")
        model = _for_transformers(run, trained)
        if (origin := origin_of(model) or Origin()).had_adapter:
            raise ValueError(
                "Its base is a model with another adapter merged in, which PEFT cannot name. "
                "Export with --format hub."
            )
        origin = origin.replace(base=Base(start.pretrained, start.revision))
        models.save_pretrained(with_origin(model, origin), folder, merge=False)


def export_gguf(run: Path, trained: Trained, path: Path, dtype: str) -> None:
    with _exporting(run, "gguf"):
        models.save_gguf(_as_pretrained(run, _merged(trained)), path, dtype=dtype)


@contextlib.contextmanager
def _exporting(run: Path, format: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"Cannot export {run} with --format {format}. {error}") from None


def _merged(trained: Trained) -> Trained:
    model = nn.remove_parametrizations(trained.model).require_grad()
    return dataclasses.replace(trained, model=model)


def _to_save(trained: Trained) -> Trained:
    """No weight of a language model changes, so `save_pretrained` may merge them one at a time."""
    return trained if getattr(trained.model, "_predicts_next_token", False) else _merged(trained)


def _for_transformers(run: Path, trained: Trained) -> Any:
    model, preprocessing = _as_pretrained(run, trained), trained.preprocessing
    if preprocessing.task == "regression" and isinstance(model, models.Decoder):
        model = _without_head_bias(run, model)
    if isinstance(model, models.ResNet | models.Vit) and preprocessing.input_shape[0] == 1:
        model = _for_colours(model, trained)
    if preprocessing.threshold is not None:
        logger.warning(
            "transformers applies no threshold. Apply the run's, %g, to its probabilities. It is "
            "decision_threshold in config.json.",
            preprocessing.threshold,
        )
    return model


def _as_pretrained(run: Path, trained: Trained) -> Any:
    model: Any = trained.model
    try:
        family_and_config(model)
    except ValueError:
        raise InputError(
            f"The model of {run} is a {type(model).__name__}, which transformers lacks. Load it "
            "with burnjax.run.load, or export it with --format onnx."
        ) from None
    refuse_linked_assets(run, run.resolve() / run_dir.PRETRAINED)
    if (source := trained.config.model.start.pretrained) and not stored_origin(run):
        refuse_linked_assets(run, source)
        model = _with_origin_of_source(model, trained)
    preprocessing, config = trained.preprocessing, getattr(model, "config", None)
    if (names := output_names(preprocessing, trained.config)) and hasattr(config, "labels"):
        model = model.replace(config=model.config.replace(labels=names))
    if isinstance(config, models.GptConfig) and config.pad_token is None:  # The run needed none.
        pad = token_fields(dict((origin_of(model) or Origin()).fields))["pad_token"]
        model = model.replace(config=model.config.replace(pad_token=pad))
    return _in_target_units(model, preprocessing) if preprocessing.task == "regression" else model


def _with_origin_of_source(model: Any, trained: Trained) -> Any:
    """A run of an earlier release did not keep the files that its model came with."""
    start, config = trained.config.model.start, family_and_config(model)[1]
    key = jax.random.key(0) if getattr(config, "d_output", None) else None
    try:
        source = find_pretrained(str(start.pretrained), start.revision)
        own = source.config(getattr(config, "head", None), getattr(config, "d_output", None))
        origin = origin_of(source.load(own, key=key))
    except InputError as error:
        logger.warning("Of what the model came with, this run has only the tokenizer. %s", error)
        return model
    if getattr(config, "generation", False) is None:
        defaults = {"generation": own.generation, "stop_tokens": own.stop_tokens}
        model = model.replace(config=config.replace(**defaults))
    return with_run_origin(model, origin, trained.preprocessing, trained.config)


def _in_target_units(model: Any, preprocessing: Preprocessing) -> Any:
    """Fold the targets' scaling into the head."""
    head, count = model.head, math.prod(preprocessing.target_shape)
    mean = preprocessing.in_target_units(np.zeros((1, count)), np.float64).ravel()
    std = preprocessing.in_target_units(np.ones((1, count)), np.float64).ravel() - mean
    matrix = np.asarray(head.matrix, np.float64) * std
    bias = mean + (0 if head.bias is None else np.asarray(head.bias.value) * std)
    if head.bias is None and isinstance(model, models.Gpt):
        # transformers gives this head no bias, but that of the norm before it can add the mean.
        shift = np.linalg.lstsq(matrix.T, mean)[0]
        if np.allclose(shift @ matrix, mean):
            beta = np.asarray(value_of(model.norm.beta))
            model = replace_at(model, "norm.beta", _param(beta + shift))
            bias = None
    weight = _param(matrix if head.layout == "row" else matrix.T)
    return model.replace(
        head=head.replace(weight=weight, bias=None if bias is None else _param(bias))
    )


def _without_head_bias(run: Path, model: Any) -> Any:
    if np.any(mean := np.asarray(model.head.bias.value)):
        raise InputError(
            f"{run} is a regression whose targets have the mean {mean.tolist()}, but in "
            f"transformers a {type(model).__name__} has no bias that could add it. Export with "
            "--format onnx, or fine-tune an encoder such as BERT."
        )
    return model.replace(head=model.head.replace(bias=None))


def _for_colours(model: Any, trained: Trained) -> Any:
    """transformers' `pipeline` turns each image into RGB, so the first layer makes it grey."""
    path = "stem.conv" if isinstance(model, models.ResNet) else "embedding.projection"
    grey = model.stem.conv if isinstance(model, models.ResNet) else model.embedding.projection
    weight = _param(np.asarray(grey.weight.value) * np.reshape(_LUMA, (1, 3, 1, 1)))
    model = replace_at(model, f"{path}.weight", weight)
    shape = (3, *trained.preprocessing.input_shape[1:])
    if isinstance(model, models.Vit):
        embedding = model.embedding.replace(input_shape=(3, *model.embedding.input_shape[1:]))
        model = model.replace(embedding=embedding, config=model.config.replace(input_shape=shape))
    preprocessing = trained.preprocessing.replace(input_shape=shape)
    return with_run_origin(model, origin_of(model), preprocessing, trained.config)


def _param(values: Any) -> Param:
    return Param(jnp.asarray(values, jnp.float32))
