"""The types that a config's tables and keys share."""

import dataclasses
from collections.abc import Collection
from typing import Any

Toml = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class IsPath:
    """Marks a key whose value is relative to the config file, unless it is one of `names`."""

    names: Collection[str] = ()
