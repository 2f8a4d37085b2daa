import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# Splitting a program to compile it on several threads costs more than it saves on small ones.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # GPUs round more by default.

# Each example compiles, so the default profile draws few. See docs/architecture.md.
_seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", _seeded, max_examples=12)
settings.register_profile("thorough", _seeded, max_examples=200)
settings.load_profile("quick")


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def cpus():
    return jax.devices("cpu")


@pytest.fixture
def shared():
    if "BURNJAX_SHARED" not in os.environ:
        pytest.skip(
            "Needs test files from outside the project. Set BURNJAX_SHARED to their folder."
        )
    return Path(os.environ["BURNJAX_SHARED"])


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
