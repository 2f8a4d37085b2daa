import pytest

import burnjax as bj
from tests.ops.xla.helpers import IN_JNP


@pytest.fixture(autouse=True)
def _in_jnp():
    """These tests are of the jnp algorithms, which the native kernels would otherwise shadow."""
    with bj.backend(bj.Autodiff(IN_JNP)):
        yield
