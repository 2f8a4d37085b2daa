"""Running a config from Python."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def train(
    config: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    overrides: Sequence[str] = (),
    resume: bool = False,
) -> dict[str, Any]:
    """Do what `burnjax train` does, and return the run's summary.

    Args:
        config: The TOML file.
        out: The run's folder.
        overrides: As for `--set`: `["train.epochs=4"]`.
        resume: Whether to go on with a run that is in `out`.
    """
    from burnjax.run.commands.train import train_from_config  # Predicting needs no matplotlib.

    overrides = [overrides] if isinstance(overrides, str) else overrides
    return train_from_config(Path(config), overrides, Path(out), resume)
