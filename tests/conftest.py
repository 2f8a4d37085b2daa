import collections
import gc
import itertools
import logging
import os
import shutil
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

import burnjax as bj
from burnjax._utils.files import cache_dir
from burnjax.ops._internal import XlaBackend, native_library
from burnjax.testing.assertions import QUICK_COMPILE

# Tests run small programs once, so compiling is nearly all their cost.
_flags = (f"--{name}={str(value).lower()}" for name, value in QUICK_COMPILE.items())
os.environ.setdefault("XLA_FLAGS", " ".join(_flags))
# The tests count on four devices, so only `make gpu-check` sees a GPU. Its workers share that.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", int(os.environ.get("BURNJAX_TEST_DEVICES", "4")))
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # GPUs round more by default.

# Compiled programs are kept between runs, and shared with the processes that tests start. JAX's own
# size limit reads every entry on each write, so the folder is emptied here when it grows large.
_compiled = cache_dir() / "tests"
if _compiled.is_dir() and sum(1 for _ in _compiled.iterdir()) > 100_000:
    shutil.rmtree(_compiled, ignore_errors=True)
_compiled = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_compiled))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", _compiled)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# JAX's caches grow to millions of objects, and walking them often took 7% of the tests' time.
gc.set_threshold(50_000, 10, 100)

# Each example compiles, so the default profile draws few. See docs/architecture.md.
_seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", _seeded, max_examples=12)
settings.register_profile("thorough", _seeded, max_examples=200)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--sample", type=int, default=1, metavar="N", help="run one in N of each test's cases"
    )


@pytest.hookimpl(trylast=True)  # After -m and -k, so that each test that they select keeps a case.
def pytest_collection_modifyitems(config, items):
    counts = collections.defaultdict(itertools.count)
    step = config.option.sample
    items[:] = [x for x in items if next(counts[x.nodeid.partition("[")[0]]) % step == 0]


def pytest_runtest_setup(item):
    if item.get_closest_marker("downloads") and "BURNJAX_DOWNLOADS" not in os.environ:
        pytest.skip("Downloads 6 GB, and needs timm and transformers. Set BURNJAX_DOWNLOADS=1.")


@pytest.fixture
def caplog(caplog, monkeypatch):
    """Older versions of pytest do not hear a logger that does not propagate."""
    monkeypatch.setattr(logging.getLogger("burnjax"), "propagate", True)
    return caplog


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
def native():
    if isinstance(library := native_library(), str):
        pytest.skip(f"Needs the native kernels, but {library}.")
    return library


@pytest.fixture
def in_jnp():
    with bj.backend(bj.Autodiff(XlaBackend(forbid="*native"))):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
