"""What a run adds to all that its model came with: labels, a tokenizer or an image processor."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from burnjax.core import InputError, Module
from burnjax.models._internal import (
    IMAGE_PROCESSOR,
    PROCESSOR_FILES,
    Origin,
    label_fields,
    with_origin,
    without_labels,
)
from burnjax.run import run_dir
from burnjax.run.config.data.images import Digits, Images
from burnjax.run.config.run_config import RunConfig
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tasks import task_of
from burnjax.run.tokenizer_files import tokenizer_files

_BILINEAR = 2


def stored_origin(run: Path) -> Origin | None:
    """A run with a link there still predicts, but passes none of these files on."""
    folder = run / run_dir.PRETRAINED
    return None if _first_link(folder) else Origin.read(folder)


def refuse_linked_assets(run: Path, folder: str | Path | None) -> None:
    """A run writes no links. Those that came in someone else's may lead to any of one's files."""
    if (
        folder
        and Path(folder).is_relative_to(run.resolve())
        and (link := _first_link(Path(folder)))
    ):
        raise InputError(
            f"{link} is a link to {link.readlink()}, which would be copied with the model. If you "
            "trust the run, replace its links with copies, as `cp -rL` does."
        )


def _first_link(folder: Path) -> Path | None:
    paths = itertools.chain([folder], folder.glob("*"), folder.glob("*/*"))
    return next(filter(Path.is_symlink, paths), None)


def with_run_origin(
    model: Module, origin: Origin | None, preprocessing: Preprocessing, config: RunConfig
) -> Module:
    """Return the trained model, such that `save_pretrained` writes what the run made of it."""
    # timm's config.json states a preprocessing, so that model goes on in transformers' own form.
    if origin is None or "architecture" in origin.fields:
        origin = Origin()
    fields, assets = dict(origin.fields), dict(origin.assets)
    if names := output_names(preprocessing, config):
        problem = {"problem_type": task_of(preprocessing).problem_type}
        fields = without_labels(fields) | label_fields(names) | problem
        if preprocessing.threshold is not None:
            fields["decision_threshold"] = preprocessing.threshold
    if preprocessing.tokenizer and not assets:
        sizes = preprocessing.vocab_size or 0, preprocessing.input_shape[0]
        assets = tokenizer_files(preprocessing.text_tokenizer, *sizes)
    elif getattr(config.data, "chat_template", None) and preprocessing.tokenizer:
        template = preprocessing.tokenizer["options"]["chat_template"]
        assets["chat_template.jinja"] = template.encode()  # It outranks the tokenizer's config.
    if len(preprocessing.input_shape) == 3 and not (preprocessing.image_processor and assets):
        assets = {name: x for name, x in assets.items() if name not in PROCESSOR_FILES}
        assets[IMAGE_PROCESSOR] = json.dumps(_processor(preprocessing, config), indent=2).encode()
    return with_origin(model, origin.replace(fields=fields, assets=assets, new_ids=()))


def output_names(preprocessing: Preprocessing, config: RunConfig) -> tuple[str, ...]:
    """Return what each of the model's outputs stands for, if the task has targets."""
    if not task_of(preprocessing).has_targets:
        return ()
    given = tuple(config.model.options.get("labels", ()))
    if names := given or preprocessing.classes or preprocessing.target_names:
        return names
    count, target = math.prod(preprocessing.target_shape), getattr(config.data, "target", None)
    if count == 1 and isinstance(target, str):
        return (target,)
    return tuple(f"LABEL_{number}" for number in range(count))


def _processor(preprocessing: Preprocessing, config: RunConfig) -> dict[str, Any]:
    """A run resizes the whole image, without cropping, which is what ViT's processor does."""
    channels, height, width = preprocessing.input_shape
    mean, std = (np.asarray(x, float) for x in (preprocessing.mean or 0, preprocessing.std or 1))
    if isinstance(config.data, Digits):
        white = 16
    else:  # An array's pixels may run from 0 to 1.
        white = 255 if isinstance(config.data, Images) or max(mean.max(), std.max()) > 1 else 1
    return {
        "image_processor_type": "ViTImageProcessor",
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
        "size": {"height": height, "width": width},
        "resample": _BILINEAR,
        "rescale_factor": 1 / 255,
        "image_mean": np.broadcast_to(mean / white, channels).tolist(),
        "image_std": np.broadcast_to(std / white, channels).tolist(),
    }
