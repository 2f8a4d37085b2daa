"""A finished run, read back from its folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax

from burnjax import store
from burnjax.core import InputError, Module
from burnjax.run import folder
from burnjax.run.config import RunConfig
from burnjax.run.modelling import Start
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.reading import read_tables


@dataclasses.dataclass(frozen=True)
class Trained:
    model: Module  # In inference mode.
    known: Preprocessing
    config: RunConfig
    data_keys_set: frozenset[str]  # By the overrides.


def load_run(run: Path, overrides: Sequence[str] = ()) -> Trained:
    status = folder.read_summary(run).get("status")
    if status != "finished":
        found = f"a run whose status is {status!r}" if status else "no run"
        raise InputError(f"{run} holds {found}, but expected a finished one from burnjax train.")
    keys = [override.partition("=")[0].strip() for override in overrides]
    for name in keys:
        if not name.startswith(("data.", "train.")) and name != "python_path":
            raise InputError(f"Got --set {name}, but a trained run takes only data.* and train.*.")
    known = Preprocessing.from_dict(folder.read_json(run / folder.PREPROCESSING))
    # The run's own backend may be absent here.
    tables = read_tables(run / folder.CONFIG, overrides) | {"backend": "xla"}
    config = RunConfig.from_tables(tables, str(run / folder.CONFIG))
    section = dataclasses.replace(config.model, start=Start())  # Its weights are in the folder.
    key = jax.random.key(config.top.seed)
    if section.kind is None:
        blank = section.blank(known, key)  # It may hold constants, which no record does.
    else:
        blank = jax.eval_shape(lambda: section.blank(known, key))
    model = store.load(blank, run / folder.MODEL).valid()
    return Trained(model, known, config, frozenset(name.removeprefix("data.") for name in keys))
