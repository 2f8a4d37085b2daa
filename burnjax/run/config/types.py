"""The types that a config's tables and keys share."""

import dataclasses
from collections.abc import Collection
from typing import Any

from burnjax.core import Config

Toml = dict[str, Any]


def dump(config: Config) -> Toml:
    """TOML has no value for None, so a table lacks those keys."""
    return config.model_dump(mode="json", exclude_none=True)


@dataclasses.dataclass(frozen=True)
class IsPath:
    """Marks a key whose value is relative to the config file, unless it is one of `names`."""

    names: Collection[str] = ()
