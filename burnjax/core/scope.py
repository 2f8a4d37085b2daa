"""Random keys and State updates: the scope that `apply` opens."""

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

T = TypeVar("T")

_current: ContextVar["Scope | None"] = ContextVar("burnjax_scope", default=None)
_captured: ContextVar["Captured | None"] = ContextVar("burnjax_captured", default=None)


@dataclasses.dataclass
class Scope:
    """What one call of `apply` knows. A State is filed under its `id`."""

    key: Array | None
    rows: Array | None
    state_ids: dict[int, str]  # The States that may be updated, with their dotted ids.
    updates: dict[int, Array] = dataclasses.field(default_factory=dict)
    draws: int = 0
    draw_offset: Array | int = 0  # Draws by the earlier layers of a `scan`, which are traced.
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)

    def branch(self) -> "Scope":
        """Return a copy that goes on from here, under the JAX transform now running."""
        return dataclasses.replace(self, updates=dict(self.updates), trace=get_opaque_trace_state())

    def opened(self) -> contextlib.AbstractContextManager["Scope"]:
        return _setting(_current, self)


@dataclasses.dataclass
class Captured:
    """The outputs that `capture` has seen under one JAX trace, by their module's path."""

    outputs: dict[str, Any] = dataclasses.field(default_factory=dict)
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)

    def opened(self) -> contextlib.AbstractContextManager["Captured"]:
        return _setting(_captured, self)

    def add(self, path: str, output: Any) -> None:
        if self.trace != get_opaque_trace_state():
            raise RuntimeError(
                f"capture cannot take the output of {path!r} out of the JAX transform that calls "
                "it. Use `burnjax.lift(transform, module, x)`, or capture a module around it."
            )
        self.outputs[path] = output


@contextlib.contextmanager
def _setting(variable: ContextVar[T | None], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def is_capturing() -> bool:
    return _captured.get() is not None


def current_captured() -> Captured:
    """Outside `capture`, what is added to this is dropped."""
    return _captured.get() or Captured()


def current_scope() -> Scope | None:
    return _current.get()


def require_scope(action: str) -> Scope:
    """Return the open scope, provided that what is done to it will reach `apply`."""
    scope = _current.get()
    if scope is None:
        raise RuntimeError(
            f"A module tried to {action} outside apply. To train, call "
            "`output, model = model.apply(x, key=key)`. To predict, call `model.valid()(x)`."
        )
    if scope.trace != get_opaque_trace_state():
        raise RuntimeError(
            f"A module tried to {action} under a JAX transform inside apply, where updates would "
            "be lost and keys repeated. Use `burnjax.lift(jax.checkpoint, block, x)` or "
            "`burnjax.scan(stacked, x)`, or put the transform around apply."
        )
    return scope


def next_key() -> Array:
    """Return a fresh random key, derived from the one given to `apply`."""
    scope = require_scope("draw a random key")
    if scope.key is None:
        raise RuntimeError(
            "A module tried to draw a random key, but apply was given none. "
            "Call `model.apply(x, key=jax.random.key(0))`, or `model.valid()(x)` to predict."
        )
    scope.draws += 1
    return jax.random.fold_in(scope.key, scope.draw_offset + scope.draws)


def current_rows() -> Array | None:
    """Return the mask of real rows that `apply` was given, if any."""
    scope = _current.get()
    return None if scope is None else scope.rows


def check_key(key: object, caller: str) -> None:
    """Accept one typed key, or one raw key from `jax.random.PRNGKey`."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == "uint32" and shape in ((2,), (4,))):
        raise TypeError(
            f"{caller} got the key {key!r:.60}, but expected one JAX random key, "
            "such as jax.random.key(0)."
        )


def split_key(key: Array, count: int) -> list[Array]:
    """Split the key that a config's `init` was given."""
    check_key(key, "init")
    return list(jax.random.split(key, count))
