"""The scope that `apply` opens: it deals random keys and collects State updates."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

_current: ContextVar["Scope | None"] = ContextVar("burnjax_scope", default=None)

# Takes a module and the arguments of a call, and makes the call in the module's place.
Interceptor = Callable[..., Any]


@dataclasses.dataclass
class Scope:
    """What one call of `apply` knows. A State is filed under the `id` of its box."""

    key: Array | None
    rows: Array | None
    state_ids: dict[int, str]  # The States that may be updated, with their dotted ids.
    updates: dict[int, Array] = dataclasses.field(default_factory=dict)
    draws: int = 0
    draw_offset: Array | int = 0  # Draws by the earlier layers of a `scan`, which are traced.
    interceptor: Interceptor | None = None
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)

    def branch(self) -> "Scope":
        """Return a copy that goes on from here, under the JAX transform now running."""
        return dataclasses.replace(self, updates=dict(self.updates), trace=get_opaque_trace_state())

    @contextlib.contextmanager
    def opened(self) -> Iterator["Scope"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)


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
