"""The dispatcher: which row of a table of algorithms a kernel's call gets, on each platform."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
from jax import lax

from burnjax.core import Backend
from burnjax.core.devices import PLATFORMS
from burnjax.core.dtypes import describe
from burnjax.core.errors import suggest
from burnjax.ops.backends.xla.foreign import with_fallback
from burnjax.ops.backends.xla.partitioning import Split, on_each_device
from burnjax.ops.base.kernels.kernel import Kernel

ACCELERATOR = "accelerator"


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """One way to compute a kernel: a row of `XlaBackend.algorithms`.

    Attributes:
        kernel: One of `extend.kernels`.
        name: What `force`, `forbid` and `explain` call it. Rows may share one.
        run: Takes the backend and the kernel's arguments, and returns what the kernel does.
        platform: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`, `"accelerator"` for any but the CPU, or
            None for all.
        supports: Takes the kernel's arguments, and says from their shapes whether `run` works.
        is_faster: Likewise, whether `run` beats the rows below it and the plain definition.
    """

    kernel: Kernel[..., Any]
    name: str
    run: Callable[..., Any]
    platform: str | None = None
    supports: Callable[..., bool] = _always
    is_faster: Callable[..., bool] = _always

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"Algorithm got the kernel {self.kernel!r}, but expected one such as "
                "extend.kernels.conv."
            )
        if self.platform not in (None, *(known := (*PLATFORMS, ACCELERATOR))):
            raise ValueError(
                f"There is no platform {self.platform!r}. {suggest(self.platform, known)}"
            )


@dataclasses.dataclass(frozen=True)
class ForeignAlgorithm(Algorithm):
    """A row that leaves XLA. The jnp rows stand in wherever JAX must see inside the call.

    Attributes:
        takes_used: Whether `run` takes `used`, which says of each result whether anything reads it.
        split: How the devices of a mesh share a call. Without it, a mesh gets the jnp rows.
        passes_check: Takes the row and the kernel's arguments, and says whether such a call gives
            the right results on this machine. It is asked last, since it may have to run one.
        has_jax_rules: Whether JAX knows the call, and batches and shards it by its own rules.
    """

    takes_used: bool = False
    split: Split | None = None
    passes_check: Callable[..., bool] = _always
    has_jax_rules: bool = False

    def call(self, fallback: Callable[..., Any], backend: Backend, *args: Any) -> Any:
        if self.has_jax_rules:
            return self.run(backend, *args)
        options: Any = {"platform": self.platform, "takes_used": self.takes_used}
        run = functools.partial(with_fallback, self.run, fallback, backend, **options)
        return run(*args) if self.split is None else on_each_device(run, self.split, *args)


class Choice(NamedTuple):
    """The algorithm that one call of a kernel gets.

    Attributes:
        kernel: The kernel's name.
        algorithm: The algorithm's name, or `"plain"` for the kernel's plain definition.
        arrays: The dtype and shape of each array in the call.
    """

    kernel: str
    algorithm: str
    arrays: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Dispatcher:
    table: Sequence[Algorithm]
    force: Sequence[str]
    forbid: Sequence[str]
    # To explain, it follows only this platform, and notes each choice.
    platform: str | None = None
    choices: list[Choice] | None = None

    def __post_init__(self) -> None:
        names = dict.fromkeys(row.name for row in self.table)
        for pattern in (*self.force, *self.forbid):
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(f"There is no algorithm {pattern!r}. {suggest(pattern, names)}")

    def choose(
        self, kernel: Kernel[..., Any], platform: str | None, *args: Any
    ) -> Algorithm | None:
        """Return the first row that is forced, or else the first that is faster."""
        platforms = (None, platform) if platform == "cpu" else (None, platform, ACCELERATOR)
        rows = [
            row
            for row in self.table
            if row.kernel is kernel
            and row.platform in platforms
            and not _matches(row, self.forbid)
            and row.supports(*args)
        ]
        forced = (row for row in rows if _matches(row, self.force))
        for row in itertools.chain(forced, (row for row in rows if row.is_faster(*args))):
            if not isinstance(row, ForeignAlgorithm) or row.passes_check(row, *args):
                return row
        return None

    @property
    def _in_jnp(self) -> "Dispatcher":
        foreign = {row.name for row in self.table if isinstance(row, ForeignAlgorithm)}
        return Dispatcher(self.table, self.force, (*self.forbid, *foreign))

    def run(self, kernel: Kernel[..., Any], backend: Backend, *args: Any) -> Any:
        def call(row: Algorithm | None) -> Any:
            if isinstance(row, ForeignAlgorithm):
                return row.call(functools.partial(self._in_jnp.run, kernel), backend, *args)
            return (kernel.plain if row is None else row.run)(backend, *args)

        default = self.choose(kernel, self.platform, *args)
        if self.choices is not None:
            arrays = (describe(x) for x in jax.tree.leaves(args) if hasattr(x, "shape"))
            self.choices.append(
                Choice(kernel.name, default.name if default else "plain", (*arrays,))
            )
            return call(default)
        # The default branch is the accelerators', so that one trace serves them all.
        named = (row.platform for row in self.table if row.kernel is kernel)
        platforms = ("cpu" if each == ACCELERATOR else each for each in named if each)
        rows = {each: self.choose(kernel, each, *args) for each in dict.fromkeys(platforms)}
        branches = {at: functools.partial(call, row) for at, row in rows.items() if row != default}
        if not branches:
            return call(default)
        # The platform that is compiled for need not be the default one, nor known yet.
        return lax.platform_dependent(default=functools.partial(call, default), **branches)


def _matches(row: Algorithm, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(row.name, pattern) for pattern in patterns)
