"""What a run learns to do. To add a task, add a file here with a subclass of `Task`."""

import importlib
import pkgutil

from burnjax.run.tasks.base import TASKS, Task, task_of

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["TASKS", "Task", "task_of"]
