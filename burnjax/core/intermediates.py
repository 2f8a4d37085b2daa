"""Intermediate outputs: reading them, as PyTorch's forward hooks do."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from burnjax.core.errors import suggest
from burnjax.core.flatten import FlatModule
from burnjax.core.module import Module
from burnjax.core.scope import Captured, current_captured
from burnjax.core.surgery import named_modules, with_forwards


def capture(
    model: Module, pattern: str, /, *args: Any, **kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    """Call `model`, and return its output and those of the modules whose path matches a glob.

    It works under `jax.jit` and `jax.grad`, and for training as `bj.apply(bj.capture, ...)`. A
    module that is called twice gives its last output. One that is not called as a module of its
    own, such as a layer under `bj.scan` or a gate of an LSTM, gives none.

    >>> model = nn.Sequential(nn.LinearConfig(2, 3).init(key), nn.Relu())
    >>> output, captured = bj.capture(model, "layers.0", jnp.ones((4, 2)))
    >>> captured["layers.0"].shape
    (4, 3)
    """
    paths = list(named_modules(model))
    if not any(fnmatchcase(path, pattern) for path in paths):
        raise ValueError(
            f"The pattern {pattern!r} matches no module of this {type(model).__name__}. "
            + suggest(pattern, filter(None, paths))
        )

    def recording(path: str, module: Module) -> Callable[..., Any] | None:
        def forward(*args: Any, **kwargs: Any) -> Any:
            output = module.forward(*args, **kwargs)
            current_captured().add(path, output)
            return output

        return forward if fnmatchcase(path, pattern) else None

    with Captured().opened() as captured:
        # Rebuilt, so that no module also records for a capture that encloses this one.
        plain = FlatModule(model).rebuild(lambda leaf: leaf.content)
        output = with_forwards(plain, recording)(*args, **kwargs)
    if not captured.outputs:
        raise ValueError(
            f"The pattern {pattern!r} matches only modules that were not called by themselves, "
            "such as those under bj.scan or inside a recurrent layer. Capture one around them."
        )
    return output, captured.outputs
