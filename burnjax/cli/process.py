"""Settings for the whole process, which the command makes and a library should not."""

import contextlib
import sys
import traceback
import warnings

import jax

from burnjax._utils.files import cache_dir
from burnjax._utils.hub_library import hide_pytorch_from_transformers
from burnjax._utils.terminal import print_error
from burnjax.core import retain_memory

_MAX_CACHE_BYTES = 2**30


def configure_process(runs_no_users_code: bool = False) -> None:
    retain_memory()
    if runs_no_users_code:
        hide_pytorch_from_transformers()
    # These may quote a path or a file, whose control characters Python would print as they are.
    warnings.showwarning = lambda *about, **_: print_error(warnings.formatwarning(*about[:4]))
    sys.excepthook = lambda *about: print_error("".join(traceback.format_exception(*about)))
    if jax.config.values["jax_compilation_cache_dir"] is None:  # Or else the user has their own.
        with contextlib.suppress(OSError):
            _use_compilation_cache()


def _use_compilation_cache() -> None:
    folder = cache_dir() / "compilation"
    folder.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
    # A run has dozens of small programs.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # An entry that a kill or a full disk has cut short only costs its compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
