import pytest


@pytest.fixture(autouse=True)
def _in_jnp(in_jnp):
    """These tests are of the jnp algorithms, which the native kernels would otherwise shadow."""
