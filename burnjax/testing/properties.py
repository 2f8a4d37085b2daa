"""What every op must do on every backend."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from burnjax import ops
from burnjax.core.backend_registry import Autodiff, Backend, backend, current_backend
from burnjax.testing.assertions import (
    QUICK_COMPILE,
    Function,
    assert_close,
    compiled,
    float_leaves,
    value_and_gradients,
)
from burnjax.testing.cases import CASES
from burnjax.testing.cases.strategies import SIDES, Call, Draws
from burnjax.testing.gradients import check_gradients

_every_op = pytest.mark.parametrize("op", CASES)
_every_rule = pytest.mark.parametrize("op", [op for op, case in CASES.items() if case.has_slope])
_tests_run = itertools.count(1)
_FLOAT32_TOLERANCE = 2e-5
DTYPES = {"float": ["float32"], "int": ["int32", "uint8", "int16"], "bool": ["bool"]}


def for_calls(
    op: str,
    check: Callable[[Call], None],
    examples: int,
    dtypes: Sequence[str] = (),
    sides: Sequence[int] = SIDES,
) -> None:
    """Check drawn calls of an op, which take the dtypes in turn.

    Each op has its own seed for each check, which is the same in every run.
    """
    case = CASES[op]
    dtypes = dtypes or DTYPES[case.kinds[0]]
    seed = zlib.crc32(f"{op} {check.__qualname__}".encode())
    for number in range(max(examples, 1)):
        call = case.draw(Draws(op, dtypes[number % len(dtypes)], sides, seed, number))
        try:
            check(call)
        except Exception as error:
            error.add_note(f"The call was {call}")
            raise


class OpSuite:
    """`test_all` fills in the attributes."""

    backend: str | Backend
    examples: int
    second_order: bool

    @pytest.fixture(autouse=True)
    def _on_the_backend(self) -> Iterator[None]:
        with backend(self.backend), jax.default_matmul_precision("highest"):
            yield
        if next(_tests_run) % 100 == 0:
            jax.clear_caches()  # Thousands of compiled programs would use up the memory maps.

    @_every_op
    def test_matches_the_reference(self, op: str) -> None:
        for_calls(op, _compare, self.examples)

    @_every_op
    def test_empty_and_size_one_dims(self, op: str) -> None:
        for_calls(op, _compare, self.examples // 2, sides=(0, 1, 2))

    @pytest.mark.parametrize(
        ("op", "kind"), [(op, kind) for op, case in CASES.items() for kind in case.kinds[1:]]
    )
    def test_integers_and_bools(self, op: str, kind: str) -> None:
        for_calls(op, _compare, self.examples // 2, DTYPES[kind])

    @_every_rule
    def test_matches_finite_differences(self, op: str) -> None:
        def check(call: Call) -> None:
            check_gradients(call.function, *call.inputs)

        for_calls(op, check, self.examples // 2, ["float64"])

    @_every_rule
    def test_composes_with_transforms(self, op: str) -> None:
        def check(call: Call) -> None:
            stacked = [np.stack([x, np.flip(x)]) for x in call.inputs]
            function = jax.vmap(functools.partial(_gradients_apart, jax.checkpoint(call.function)))
            if self.second_order:
                function = functools.partial(value_and_gradients, function)
            actual, expected = _both(function, stacked)
            assert_close("The result", actual, expected, "the reference", 1e-8)

        with jax.enable_x64(True):
            for_calls(op, check, self.examples // 2, ["float64"])

    @pytest.mark.parametrize("op", [op for op, case in CASES.items() if case.reads_arrays])
    def test_stays_on_its_device_and_in_16_bits(self, op: str) -> None:
        device = _second_device()

        def check(call: Call) -> None:
            inputs = jax.device_put(call.inputs, device)
            output, gradients = value_and_gradients(call.function, *inputs)
            # JAX binds to no device the zeros that it makes up where no gradient flows, nor a
            # gradient of its own that needs only the input's shape.
            has_rules = isinstance(current_backend(), Autodiff)
            flowing = [x for x in gradients if x.committed or (has_rules and np.asarray(x).any())]
            devices = {ops.device(x) for x in jax.tree.leaves((output, flowing))}
            assert devices == {device}, f"Inputs on {device} gave results on {devices}."
            kept = [*gradients, *float_leaves(output)[: op != "cast"]]
            dtypes = {x.dtype for x in kept}
            assert dtypes <= {inputs[0].dtype}, f"Inputs of {inputs[0].dtype} gave {dtypes}."

        dtypes = ["bfloat16", "float16"] if CASES[op].kinds[0] == "float" else []
        for_calls(op, check, self.examples // 2, dtypes)

    @pytest.mark.parametrize("op", [op for op, case in CASES.items() if case.reads_arrays])
    def test_works_on_explicit_mesh_axes(self, op: str) -> None:
        devices = [jax.local_devices()[0], _second_device()]
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=devices)
        turns = itertools.count()

        def check(call: Call) -> None:
            function, turn = functools.partial(value_and_gradients, call.function), next(turns)
            inputs = [_split(x, mesh, turn + at) for at, x in enumerate(call.inputs)]
            # jit would drop an input that is read only for its shape, and with it the devices.
            run = jax.jit(function, keep_unused=True, compiler_options=QUICK_COMPILE)
            with jax.set_mesh(mesh if turn % 2 else None):
                actual = run(*inputs)
            expected = run(*call.inputs)
            assert_close("The result", actual, expected, "one device", _FLOAT32_TOLERANCE)

        for_calls(op, check, self.examples // 2, sides=(2, 4, 6))

    @pytest.mark.parametrize("op", [op for op, case in CASES.items() if not case.reads_arrays])
    def test_creates_on_the_device_asked_for(self, op: str) -> None:
        device = _second_device()

        def check(call: Call) -> None:
            assert ops.device(getattr(ops, op)(*call.args, **call.options, device=device)) == device

        for_calls(op, check, self.examples // 4)

    def test_a_gradient_returns_to_its_device(self) -> None:
        x = jax.device_put(jnp.arange(3.0), _second_device())
        y, backward = jax.vjp(lambda x: ops.to_device(x, jax.local_devices()[0]), x)
        assert ops.device(y) == jax.local_devices()[0]
        assert ops.device(backward(y)[0]) == ops.device(x)
        assert_close("The gradient", backward(y), x, "the identity", 0)


def _second_device() -> Any:
    if len(jax.local_devices()) < 2:
        pytest.skip("Needs two devices. JAX_NUM_CPU_DEVICES=2 simulates them on a CPU.")
    return jax.local_devices()[1]


def _split(x: Any, mesh: Mesh, turn: int) -> Any:
    """Shard one of the dims that the mesh divides, if there is any."""
    dims = [dim for dim, size in enumerate(x.shape) if size % mesh.size == 0]
    spec = [None] * dims[turn % len(dims)] + ["x"] if dims else []
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def _both(function: Function, inputs: Sequence[Any]) -> Any:
    """Run on the backend under test and on the reference, in one program."""

    def run(*inputs: Array) -> Any:
        with backend("reference"):
            expected = function(*inputs)
        return function(*inputs), expected

    return compiled(run)(*inputs)


def _compare(call: Call) -> None:
    actual, expected = _both(functools.partial(value_and_gradients, call.function), call.inputs)
    assert_close("The output", actual[0], expected[0], "the reference", _FLOAT32_TOLERANCE)
    assert_close("The gradient", actual[1], expected[1], "the reference", _FLOAT32_TOLERANCE)


def _gradients_apart(function: Function, *held: Array) -> Any:
    """Use the op once for each input, with its other inputs held constant."""

    def energy(*varied: Array) -> Any:
        outputs = [function(*held[:at], x, *held[at + 1 :]) for at, x in enumerate(varied)]
        return sum(jnp.sin(jnp.nan_to_num(y, neginf=0)).sum() for y in float_leaves(outputs))

    return jax.grad(energy, range(len(held)))(*held)
