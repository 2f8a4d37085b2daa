"""A user's own code, named in a config as `"package.module:function"`."""

import contextlib
import contextvars
import dataclasses
import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.core.errors import suggest

_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_KEYS = frozenset(
    {"data.kind", "model.kind", "model.family", "train.loss", "train.metrics", "train.reward"}
)


@dataclasses.dataclass(frozen=True)
class _Policy:
    allows_code: bool = True
    trusts_runs: bool = False
    announced: set[str] | None = None
    own_keys: frozenset[str] | None = None  # In an untrusted run, the only keys that may name code.


_policy = contextvars.ContextVar("policy", default=_Policy())  # noqa: B039  # It is frozen.


@contextlib.contextmanager
def _using(policy: _Policy) -> Iterator[None]:
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def command_scope(
    *, allows_code: bool = True, trust_code: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Within one command, each name is announced once before it is imported, or else refused."""
    return _using(_Policy(allows_code, trust_code, set()))


def run_folder_scope(overrides: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """The config in use is a run folder's, which anyone may have written, but for `overrides`."""
    if trusts_runs():
        return contextlib.nullcontext()
    pairs = (override.partition("=") for override in overrides)
    own = frozenset(key.strip() for key, _, value in pairs if _NAME.search(value))
    return _using(dataclasses.replace(_policy.get(), own_keys=own & _KEYS))


def trusts_runs() -> bool:
    return _policy.get().trusts_runs


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def extend_path(folders: Iterable[str]) -> None:
    """They come last, so that a stray file there hides no installed package."""
    policy = _policy.get()
    if not policy.allows_code or policy.own_keys == frozenset():
        return  # Or a file there could pass for an optional package.
    sys.path += [folder for folder in (*folders, str(Path.cwd())) if folder not in sys.path]
    importlib.invalidate_caches()


def _check_allowed(key: str, name: str) -> None:
    policy = _policy.get()
    if not policy.allows_code:
        raise InputError(
            f"{key} is {name!r}, which is code, and --no-code refuses that. If you trust it, leave "
            "the flag out."
        )
    if policy.own_keys is not None and key not in policy.own_keys:
        raise InputError(
            f"The run's {key} is {name!r}, which is code, and has not been run. If you trust the "
            "run's folder as you would a script, add --trust-code, or trust_code=True in Python."
        )


def _announce(key: str, name: str) -> None:
    if (announced := _policy.get().announced) is not None and name not in announced:
        announced.add(name)
        package = re.split(r"[.:]", name)[0]  # Looking for a submodule would run its package.
        with contextlib.suppress(ValueError):  # A module that was made at run time has no spec.
            if (spec := importlib.util.find_spec(package)) is None:
                return
            name += f" from {spec.origin or ', '.join(spec.submodule_search_locations or ())}"
        logger.warning("Running the code that %s names: %s", key, name)


def load(key: str, name: str) -> Any:
    _check_allowed(key, name)
    _announce(key, name)
    module_name, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{key} is {name!r}, but there is no module {error.name!r}. Install it, or put it in "
            "the current folder or one of python_path."
        ) from None
    try:
        return pkgutil.resolve_name(name)
    except AttributeError:
        public = [each for each in vars(module) if not each.startswith("_")]
        raise InputError(
            f"{key} is {name!r}, but {module_name} has no {attribute!r}. "
            + suggest(attribute, public)
        ) from None


def load_function(key: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = load(key, name)
    if not callable(function):
        raise InputError(f"{key} is {name!r}, a {type(function).__name__}, but should be callable.")
    return function


def call(key: str, name: str, options: Mapping[str, Any], offered: Mapping[str, Any]) -> Any:
    """Call with `options`, and with those of `offered` that the function names."""
    function = load_function(key, name)
    if fields := getattr(function, "model_fields", None):  # A config, which checks its own.
        return function(**{each: x for each, x in offered.items() if each in fields} | {**options})
    signature = inspect.signature(function)
    arguments = {each: x for each, x in offered.items() if each in signature.parameters}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
    if "max_length" in offered.keys() - arguments.keys() and not takes_any:
        options = {each: x for each, x in options.items() if each != "max_length"}  # The run's own.
    try:
        bound = signature.bind(**arguments | {**options})
    except TypeError as error:
        raise InputError(
            f"{key} is {name}{signature}, but the call fails: {error}. It gets the other keys of "
            f"its table, and any of {', '.join(offered)} that it names."
        ) from None
    return function(*bound.args, **bound.kwargs)
