"""Modules, devices, dtypes and the choice of backend. `burnjax` exports the same names."""

from burnjax.core.allocator import retain_memory
from burnjax.core.backend_registry import Autodiff, Backend, backend
from burnjax.core.config import Config
from burnjax.core.devices import device
from burnjax.core.display import summary
from burnjax.core.errors import InputError
from burnjax.core.fields import field
from burnjax.core.intermediates import capture
from burnjax.core.module import Module
from burnjax.core.param import Param, State
from burnjax.core.scope import next_key
from burnjax.core.surgery import map_modules, named_modules, replace_at
from burnjax.core.transforms import apply, lift, scan
from burnjax.core.visitors import ModuleMapper, ModuleVisitor
