"""What the contenders in JAX share."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY

OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), targets).mean()


def peak_device_bytes() -> int | None:
    """JAX cannot reset it, so it includes the buffers of XLA's autotuning."""
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


class Program(NamedTuple):
    """`step(state, *batch)` returns the new state and the loss."""

    step: Callable[..., Any]
    state: Any
    batch: tuple[Any, ...]


class Jitted:
    """A program, compiled with its state donated."""

    def __init__(
        self,
        step: Callable[..., Any],
        state: Any,
        batch: tuple[Any, ...],
        options: dict[str, Any] | None = None,
    ) -> None:
        self._state, self._batch = jax.device_put((state, batch))
        start = time.perf_counter()
        jitted = jax.jit(step, donate_argnums=0, compiler_options=options)
        self.compiled = jitted.lower(self._state, *self._batch).compile()
        self.compile_seconds = time.perf_counter() - start
        self.temporary_bytes = self.compiled.memory_analysis().temp_size_in_bytes

    def step(self) -> jax.Array:
        self._state, loss = self.compiled(self._state, *self._batch)
        return loss

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def peak_device_bytes(self) -> int | None:
        return peak_device_bytes()
