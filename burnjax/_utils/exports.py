"""A package names each export once, as `from module import name as name`.

Type checkers read that form. `import *` and the API reference read `__all__`, made from it.
"""

from types import ModuleType
from typing import Any


def list_exports(namespace: dict[str, Any]) -> None:
    """Set `__all__` in the `globals()` of a package."""
    namespace["__all__"] = sorted(
        name
        for name, value in namespace.items()
        if not name.startswith("_") and not isinstance(value, ModuleType)
    )
