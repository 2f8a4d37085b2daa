"""How an MLP trains on a table, unless the config says."""

import dataclasses
from typing import Any

from burnjax.run.config.data.base import PreparedData
from burnjax.run.config.run_config import RunConfig

_MIN_EPOCHS, _MAX_EPOCHS, _ENOUGH_ROWS_SEEN = 10, 40, 1_000_000
_DROPOUT = 0.25


def with_table_defaults(config: RunConfig, prepared: PreparedData) -> RunConfig:
    if (config.kinds["data"], config.kinds["model"]) != ("csv", "mlp"):
        return config
    epochs = min(max(_ENOUGH_ROWS_SEEN // len(prepared.splits["train"]), _MIN_EPOCHS), _MAX_EPOCHS)
    train: dict[str, Any] = {"epochs": epochs, "restore_best": "valid" in prepared.splits or None}
    given = config.train.model_fields_set
    unset = {key: x for key, x in train.items() if key not in given and x is not None}
    model = dataclasses.replace(config.model, options={"dropout": _DROPOUT} | config.model.options)
    return dataclasses.replace(config, model=model, train=config.train.replace(**unset))
