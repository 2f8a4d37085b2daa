"""How an MLP trains on a table, unless the config says."""

import dataclasses
from typing import Any

from burnjax.run.config.data.base import PreparedData
from burnjax.run.config.run_config import RunConfig
from burnjax.run.config.types import Toml

_MIN_EPOCHS, _MAX_EPOCHS, _ENOUGH_ROWS_SEEN = 10, 40, 1_000_000
_DROPOUT = 0.25


def with_table_defaults(config: RunConfig, prepared: PreparedData, begun: Toml | None) -> RunConfig:
    """`begun` is the stored config of a run that is resumed, which keeps the defaults it had."""
    if (config.kinds["data"], config.kinds["model"]) != ("csv", "mlp"):
        return config
    epochs = min(max(_ENOUGH_ROWS_SEEN // len(prepared.splits["train"]), _MIN_EPOCHS), _MAX_EPOCHS)
    train: dict[str, Any] = {"epochs": epochs, "restore_best": "valid" in prepared.splits or None}
    dropout = _DROPOUT
    if begun is not None:
        train = {key: begun.get("train", {}).get(key) for key in train}
        dropout = begun.get("model", {}).get("dropout", dropout)
    given = config.train.model_fields_set
    unset = {key: x for key, x in train.items() if key not in given and x is not None}
    model = dataclasses.replace(config.model, options={"dropout": dropout} | config.model.options)
    return dataclasses.replace(config, model=model, train=config.train.replace(**unset))
