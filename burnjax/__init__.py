"""Burn's deep-learning framework as functional JAX, on hand-written backward rules."""

import importlib.util
from typing import TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "Autodiff",
    "Backend",
    "Config",
    "InputError",
    "Module",
    "ModuleMapper",
    "ModuleVisitor",
    "Param",
    "State",
    "apply",
    "backend",
    "capture",
    "data",
    "device",
    "extend",
    "field",
    "lift",
    "map_modules",
    "metrics",
    "models",
    "named_modules",
    "next_key",
    "nn",
    "onnx",
    "ops",
    "optim",
    "replace_at",
    "retain_memory",
    "run",
    "scan",
    "store",
    "summary",
    "testing",
    "train",
    "vision",
]

if TYPE_CHECKING:
    from burnjax import (
        data,
        extend,
        metrics,
        models,
        nn,
        onnx,
        ops,
        optim,
        run,
        store,
        testing,
        train,
        vision,
    )
    from burnjax.core import (
        Autodiff,
        Backend,
        Config,
        InputError,
        Module,
        ModuleMapper,
        ModuleVisitor,
        Param,
        State,
        apply,
        backend,
        capture,
        device,
        field,
        lift,
        map_modules,
        named_modules,
        next_key,
        replace_at,
        retain_memory,
        scan,
        summary,
    )
else:
    # Exports load on first use, so that `burnjax --help` need not import JAX.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'burnjax' has no attribute {name!r}")
        if importlib.util.find_spec(f"burnjax.{name}"):
            return importlib.import_module(f"burnjax.{name}")
        if name in ("Backend", "backend"):
            importlib.import_module("burnjax.ops")  # It registers the backends and the kernels.
        export = globals()[name] = getattr(importlib.import_module("burnjax.core"), name)
        return export

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
