"""The check of each kernel on its first use. Without a GPU, the CPU stands in for the card."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import burnjax as bj
from burnjax import extend, ops
from burnjax.ops._internal import quantized_linear
from burnjax.ops.backends.xla.cuda import card, verification
from burnjax.run.commands.info import info
from tests.accelerators.triton.helpers import in_triton
from tests.helpers import normal
from tests.ops.xla.helpers import choices

pytestmark = pytest.mark.slow

X, SCALE, DATA = normal(3, 32), normal(6, 2), (9 * normal(6, 2, 16)).astype(np.int8)


@pytest.fixture(autouse=True)
def said(launches, monkeypatch, tmp_path, caplog):
    found = card.Card(card.compute_capability(), jax.devices()[0])
    monkeypatch.setattr(card, "find", lambda: found)
    monkeypatch.setattr(verification, "cache_dir", lambda: tmp_path)
    for cached in (cleared := (verification.folder, verification._say_once)):
        cached.cache_clear()
    yield lambda: caplog.messages
    for cached in cleared:
        cached.cache_clear()


def algorithm():
    found = extend.XlaBackend().explain(quantized_linear, X, DATA, SCALE, platform="cuda")
    return found[0].algorithm


def break_kernels(monkeypatch, change):
    sound = card.jax_triton()
    broken = type("Broken", (), {"triton_call": lambda **x: change(sound.triton_call(**x))})
    monkeypatch.setattr(card, "jax_triton", lambda: broken)


@pytest.fixture
def rounding():
    with jax.default_matmul_precision(None):  # Or else float32 is left to cuBLAS.
        yield


def test_a_sound_kernel_is_checked_once(launches, said):
    assert algorithm() == "decoding_triton"
    assert [launch["outputs"] for launch in launches] == [100, 6]
    assert algorithm() == "decoding_triton"
    assert [launch["outputs"] for launch in launches] == [100, 6, 6]
    assert not said()
    assert "quantized_matmul by decoding_triton: 1 passed" in info()


def test_a_cache_that_cannot_be_written_stops_nothing(launches, tmp_path):
    (tmp_path / "cuda").touch()
    assert algorithm() == "decoding_triton"
    assert [launch["outputs"] for launch in launches] == [100, 6]


def fails_to_compile(results):
    raise ValueError("Shared memory requested\nexceeds device resources.")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda results: [results[0].at[-1, -1].add(9)], "it differs from jnp by 9"),
        (lambda results: [results[0].at[0, 0].set(jnp.nan)], "it differs from jnp by nan"),
        (fails_to_compile, "ValueError: Shared memory requested exceeds"),
    ],
)
def test_a_faulty_kernel_is_not_used_and_one_line_says_so(monkeypatch, said, change, reason):
    break_kernels(monkeypatch, change)
    assert [algorithm(), algorithm()] == ["plain", "plain"]
    with bj.backend(in_triton()):  # Not even by force.
        y = quantized_linear(X, DATA, SCALE)
    np.testing.assert_allclose(y, X @ (DATA * SCALE[..., None]).reshape(6, 32).T, atol=1e-4)
    (line,) = said()
    assert "Not using decoding_triton for quantized_matmul" in line
    assert reason in line
    assert reason in info()


def test_a_kernel_that_ended_the_process_is_not_tried_again(monkeypatch, said):
    def exits(results):
        raise SystemExit

    break_kernels(monkeypatch, exits)
    with pytest.raises(SystemExit):
        algorithm()
    assert algorithm() == "plain"
    assert "a process ended while checking it" in said()[0]


def test_a_full_card_is_not_held_against_the_kernel(monkeypatch):
    def exhausted(results):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.")

    with monkeypatch.context() as patch:
        break_kernels(patch, exhausted)
        with pytest.raises(RuntimeError, match="Out of memory"):
            algorithm()
    assert algorithm() == "decoding_triton"


def attend(query, kv, bias):
    options = {"window": 600, "softcap": 30.0, "dropout": 0.1, "dropout_key": jax.random.key(0)}
    return ops.attention(query, kv, kv, np.zeros((1, 1, 1, 900), bool), bias, **options)


def decode(query, kv):
    return ops.attention(query, kv, kv, is_causal=True)


def loss(hidden, weight, bias):
    return ops.linear_cross_entropy(hidden, weight, np.zeros(4096, int), bias)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (attend, [(1, 1, 900, 8), (1, 1, 900, 8), (900, 900)]),
        (decode, [(3, 2, 1, 8), (3, 1, 2000, 8)]),
        (loss, [(4096, 8), (8, 1001), (1001,)]),
    ],
)
def test_the_check_runs_the_code_of_the_real_call(launches, said, rounding, function, shapes):
    inputs = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    found = functools.partial(choices, function, *inputs, platform="cuda")
    found(backend=extend.XlaBackend())
    both = launches.copy()
    launches.clear()
    found(backend=extend.XlaBackend())  # The verdicts are stored now.

    def variants(launches):
        return {(x["name"], x.get("C"), x.get("STRIDE"), x["num_warps"]) for x in launches}

    grids = {x["grid"] for x in launches}
    assert grids
    assert variants(x for x in both if x["grid"] not in grids) == variants(launches)
    assert not said()
