"""The `xla` backend: its every kernel goes through the dispatcher."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

from burnjax._utils.checks import check_choice, integer
from burnjax.core import Autodiff, Backend, backend
from burnjax.core.devices import PLATFORMS, default_platform
from burnjax.ops.backends.xla.dispatch import Algorithm, Choice, Dispatcher
from burnjax.ops.backends.xla.table import ALGORITHMS
from burnjax.ops.base.kernels.kernel import KERNELS, Kernel


class XlaBackend(Backend):
    """The default backend's kernels: the fastest known algorithm for each platform and shape.

    Wrap it in `Autodiff`. A subclass may add rows to `algorithms`, or define a kernel as a method
    and leave the calls that it does not want to `super()`.

    Args:
        force: Globs over names of algorithms to use wherever they support the call.
        forbid: Globs over those never to use.
        max_block_size: The most rows, queries or classes in a block of a loop. It is for tests,
            whose small inputs would fit one block.

    Attributes:
        algorithms: The table. A call gets the first row that supports it and is faster.

    >>> x, weight = jnp.ones((8, 64, 32, 32)), jnp.ones((64, 64, 3, 3))
    >>> extend.XlaBackend(forbid="*native").explain(ops.conv2d, x, weight, platform="cpu")[0][:2]
    ('conv', 'winograd_f4')
    >>> extend.XlaBackend(force="im2col").explain(ops.conv2d, x, weight, platform="cpu")[0][:2]
    ('conv', 'im2col')
    """

    algorithms: ClassVar[Sequence[Algorithm]] = ALGORITHMS

    def __init__(
        self,
        *,
        force: str | Sequence[str] = (),
        forbid: str | Sequence[str] = (),
        max_block_size: int | None = None,
    ) -> None:
        if max_block_size is not None:
            integer("XlaBackend", "max_block_size", max_block_size, minimum=1)
        self.max_block_size = max_block_size
        force, forbid = ((x,) if isinstance(x, str) else tuple(x) for x in (force, forbid))
        self._dispatcher = Dispatcher(self.algorithms, force, forbid)

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self.algorithms, (), ())  # For a subclass with an `__init__` of its own.

    def explain(
        self, function: Callable[..., Any], *args: Any, platform: str | None = None
    ) -> list[Choice]:
        """List the algorithms that `function(*args)` gets, each distinct call once. Nothing runs.

        Kernels that have no row, or that a subclass defines, are left out. `platform` need not be
        present, and defaults to that of JAX's default device.
        """
        platform = platform or default_platform()
        check_choice("explain", "platform", platform, PLATFORMS)
        noting = copy.copy(self)  # Another backend, so that no trace is reused.
        choices: list[Choice] = []
        noting._dispatcher = dataclasses.replace(
            self._dispatcher, platform=platform, choices=choices
        )
        with backend(Autodiff(noting)):
            jax.eval_shape(lambda *args: function(*args), *args)
        return list(dict.fromkeys(choices))


def _dispatching(kernel: Kernel[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(kernel.plain)

    def method(self: XlaBackend, *args: Any, **kwargs: Any) -> Any:
        has_rows = any(row.kernel is kernel for row in self.algorithms)
        if not has_rows or any(_is_overridden(self, part) for part in kernel.parts):
            return kernel.plain(self, *args, **kwargs)
        return self._dispatcher.run(kernel, *signature.bind(self, *args, **kwargs).args)

    method.__name__, method.__doc__ = kernel.name, kernel.__doc__
    first, *rest = signature.parameters.values()
    shown = [first.replace(name="self", annotation=first.empty), *rest]
    method.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
    return method


def _is_overridden(chosen: XlaBackend, kernel: Kernel[..., Any]) -> bool:
    return getattr(type(chosen), kernel.name) is not getattr(XlaBackend, kernel.name)


for _kernel in KERNELS.values():
    setattr(XlaBackend, _kernel.name, _dispatching(_kernel))


def create_backend() -> Backend:
    return Autodiff(XlaBackend())
