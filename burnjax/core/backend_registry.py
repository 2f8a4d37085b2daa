"""Backends, and the choice among them."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, cast

import jax

from burnjax.core.errors import suggest

# The backends are made of ops, so `ops` fills these in when it is imported.
FACTORIES: dict[str, Callable[[], "Backend"]] = {}
SUBCLASS_CHECKS: list[Callable[[type["Backend"]], None]] = []


class Backend:
    """A set of kernels, differentiated by JAX unless it is wrapped in `Autodiff`.

    A subclass replaces a kernel by defining a method of its name, such as `matmul`, `conv`,
    `window_max` or `window_sum`. `extend.kernels` has them all. This class replaces none, which
    makes it the reference backend. To keep the tuned algorithms, subclass `extend.XlaBackend`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for check in SUBCLASS_CHECKS:
            check(cls)


@dataclass(frozen=True)
class Autodiff(Backend):
    """A backend's kernels, differentiated by the hand-written rules.

    Attributes:
        inner: The backend whose kernels the rules call.
    """

    inner: Backend

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Backend) or isinstance(self.inner, Autodiff):
            raise TypeError(f"Autodiff got {self.inner!r}, but expected an undecorated Backend.")


DEFAULT_BACKEND = "xla"

# Unlike a ContextVar, this is part of jit's cache key, so no trace outlives its backend.
_choice = jax.make_user_context(DEFAULT_BACKEND)


def backend(choice: str | Backend) -> AbstractContextManager[None]:
    """Run the ops inside a `with` block on a backend, given by name or as an object.

    The names are `"xla"` (the default), `"reference"`, `"ndarray"` and `"tch"`. The choice belongs
    to the calling thread. An op's gradient comes from the backend that ran it.
    """
    if not isinstance(choice, Backend):
        check_backend_name(choice)
    return cast(AbstractContextManager[None], _choice(choice))


def check_backend_name(name: str) -> str:
    if not isinstance(name, str) or name not in FACTORIES:
        raise ValueError(f"There is no backend {name!r}. {suggest(name, FACTORIES)}")
    _load(name)  # A library that is missing should be reported now, and not by the first op.
    return name


def current_backend() -> Backend:
    choice = _choice.value
    return choice if isinstance(choice, Backend) else _load(choice)


def uses_autodiff() -> bool:
    """Whether the hand-written rules are in use. A program need not have imported `ops` to ask."""
    return _choice.value == DEFAULT_BACKEND or isinstance(current_backend(), Autodiff)


def kernels_of(chosen: Backend) -> Backend:
    return chosen.inner if isinstance(chosen, Autodiff) else chosen


@functools.cache
def _load(name: str) -> Backend:
    return FACTORIES[name]()
