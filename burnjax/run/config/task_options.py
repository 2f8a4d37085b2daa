"""The keys of `[train]` that only some tasks take, and what else the task fills in."""

import dataclasses

from burnjax.core import InputError
from burnjax.run.config.run_config import RunConfig
from burnjax.run.config.schema import TaskOptions
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tasks import TASKS, task_of


def with_task_options(config: RunConfig, preprocessing: Preprocessing) -> RunConfig:
    task, given = task_of(preprocessing), config.train.model_fields_set
    own = task.options_for(config.train)
    for key in TaskOptions.model_fields:
        if getattr(config.train, key) is not None and key not in own:
            takers = [name for name, each in TASKS.items() if key in each.options]
            needs = "train.teacher" if key in task.options else f"the task {' or '.join(takers)}"
            raise InputError(f"train.{key} needs {needs}, but this is {task.name}. Leave it out.")
    unset = {key: x for key, x in own.items() if key not in given and x is not None}
    config = dataclasses.replace(config, train=config.train.replace(**unset))
    if (token := preprocessing.end_token) is None or "stop_tokens" in config.model.options:
        return config
    # A base model must stop where it has learned to end its turn.
    stops = config.model.resolved(preprocessing).get("stop_tokens", [token])
    options = config.model.options | ({} if token in stops else {"stop_tokens": [*stops, token]})
    return dataclasses.replace(config, model=dataclasses.replace(config.model, options=options))
