"""A finished run, read back from its folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax

from burnjax import store
from burnjax._utils.logging import logger
from burnjax.core import InputError, Module
from burnjax.models._internal import origin_of
from burnjax.run import plugins, run_dir
from burnjax.run.config.classes import with_class_options
from burnjax.run.config.loader import read_tables
from burnjax.run.config.run_config import RunConfig
from burnjax.run.origin import stored_origin, with_run_origin
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tasks import task_of
from burnjax.store._internal import load_views


@dataclasses.dataclass(frozen=True)
class Trained:
    model: Module  # In inference mode.
    preprocessing: Preprocessing
    config: RunConfig
    data_keys_set: frozenset[str]  # By the overrides.


def load_run(run: Path, overrides: Sequence[str] = (), *, to_save: bool = False) -> Trained:
    """A language model that is only `to_save` stays in its file, and so may exceed memory."""
    summary = run_dir.read_summary(run)
    status, finished = summary.get("status"), run_dir.last_finished(summary)
    if finished is None:
        found = f"a run whose status is {status!r}" if status else "no run"
        raise InputError(f"{run} holds {found}, but expected a finished one from burnjax train.")
    if status != "finished":
        logger.warning("Using the last finished model of %s, whose status is %r.", run, status)
    keys = [override.partition("=")[0].strip() for override in overrides]
    for name in keys:
        if not name.startswith(("data.", "train.")) and name not in ("python_path", "model.family"):
            raise InputError(
                f"Got --set {name}, but a trained run takes only data.* and train.*, python_path "
                "and model.family."
            )
    preprocessing = run_dir.read_preprocessing(run)
    # The run's own backend may be absent here.
    tables = read_tables(run / run_dir.CONFIG, overrides) | {"backend": "xla"}
    if not plugins.trusts_runs() and "python_path" not in keys:
        tables.pop("python_path", None)  # A file there could pass for the module that --set names.
    with plugins.run_folder_scope(overrides):
        config = RunConfig.from_tables(tables, str(run / run_dir.CONFIG))
        preprocessing = with_class_options(preprocessing, config.train)
        blank = config.model.to_load_into(preprocessing, jax.random.key(config.top.seed))
    load = load_views if to_save and getattr(blank, "_predicts_next_token", False) else store.load
    model = load(blank, run / run_dir.MODEL).valid()
    model = task_of(preprocessing).for_inference(model, config.train)
    if config.model.kind is None or config.model.kind.family is not None:
        origin = stored_origin(run) or origin_of(model)
        model = with_run_origin(model, origin, preprocessing, config)
    return Trained(
        model, preprocessing, config, frozenset(name.removeprefix("data.") for name in keys)
    )
