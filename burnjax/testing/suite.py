"""The entry to the op suite, which imports pytest only when it is called."""

from burnjax.core.backend_registry import Backend


def test_all(backend: str | Backend, *, examples: int = 4, second_order: bool = False) -> type:
    """Return a pytest class that holds every op and its gradient to the reference backend.

        TestMine = burnjax.testing.test_all(Autodiff(Mine()))

    `examples` is how many calls of each op are drawn for the main comparison. The other tests draw
    a share of that. With `second_order`, gradients are differentiated again.
    """
    try:
        from burnjax.testing.properties import OpSuite
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"test_all needs {error.name}. Install it with `pip install 'burnjax[testing]'`."
        ) from error
    if examples < 1:
        raise ValueError(f"test_all got examples={examples}, but expected at least 1.")
    settings = {"backend": backend, "examples": examples, "second_order": second_order}
    return type("TestAll", (OpSuite,), settings)


test_all.__test__ = False  # type: ignore[attr-defined]  # Or pytest would collect an import of it.
