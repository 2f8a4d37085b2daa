"""A slip in a call to the C++ gives an error that names the kernel and the array."""

import functools
import re
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct

import burnjax as bj
from burnjax import extend
from burnjax.ops.backends.xla.native import build, library
from tests.ops.native.cases import DRAWN
from tests.ops.native.helpers import with_gradients

pytestmark = pytest.mark.usefixtures("native")

SOURCE = "".join(file.read_text() for file in build.SOURCE.iterdir())
KERNELS = sorted(re.findall(r'^const Register<.*\("(\w+)"\);', SOURCE, re.MULTILINE))
OPTIONAL = set(re.findall(r'\("(\w+)", [^)]*kOptional', SOURCE))
EMPTY = ShapeDtypeStruct((0,), np.float32)


class Call(NamedTuple):
    kernel: str
    inputs: list
    results: list
    options: list

    def arrays(self):
        return [*self.inputs, *self.results]

    def present(self):
        return {at: x for at, x in enumerate(self.arrays()) if x.size}

    def with_array(self, at, shape, dtype):
        arrays, count = self.arrays(), len(self.inputs)
        arrays[at] = ShapeDtypeStruct(shape, dtype)
        return self._replace(inputs=arrays[:count], results=arrays[count:])

    def run(self):
        inputs = [jnp.zeros(x.shape, x.dtype) for x in self.inputs]
        results = library.call(self.kernel, inputs, self.results, self.options)
        return sum(x.ravel()[0].astype(np.float32) for x in results if x.size) + jnp.float32(0)


@functools.cache
def recorded():
    """Of the calls that the drawn cases make to each kernel, the one with the most arrays."""
    calls, ffi_call = [], jax.ffi.ffi_call

    def record(target, results, **settings):
        def function(*inputs, kernel, options):
            types = [ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
            calls.append(Call(kernel, types, results, options.tolist()))
            return ffi_call(target, results, **settings)(*inputs, kernel=kernel, options=options)

        return function

    jax.clear_caches()
    for draw in DRAWN.values():
        for seed in range(4):
            case = draw(np.random.default_rng(seed))
            backend = bj.Autodiff(extend.XlaBackend(force=case.force))
            with mock.patch("jax.ffi.ffi_call", record), bj.backend(backend):
                jax.eval_shape(with_gradients(case.function), *case.inputs)
    calls.sort(key=lambda x: (len(x.present()), -sum(array.size for array in x.arrays())))
    return {x.kernel: x for x in calls}


def errors(calls):
    """The reason why each call is refused, or None. One program holds them all, to save time."""
    program = jax.jit(lambda at: jax.lax.switch(at, [x.run for x in calls]))

    def error(at):
        try:
            program(at).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as exception:
            pattern = f"INVALID_ARGUMENT: In the native kernel {calls[at].kernel}: (.*)"
            return re.search(pattern, str(exception))[1]
        return None

    return [error(at) for at in range(len(calls))]


@pytest.mark.parametrize("kernel", KERNELS)
def test_wrong_dtypes_and_counts_and_missing_arrays(kernel):
    call = recorded()[kernel]
    present = call.present()
    other = {True: np.int32, False: np.float32}
    retyped = [call.with_array(at, x.shape, other[x.dtype == "f4"]) for at, x in present.items()]
    # XLA drops a call whose only result is empty.
    removable = list(present)[: -1 if len(call.results) == 1 else None]
    emptied = [call.with_array(at, (0,), present[at].dtype) for at in removable]
    extra = {"inputs": EMPTY, "results": EMPTY, "options": 1}
    longer = [call._replace(**{kind: [*getattr(call, kind), x]}) for kind, x in extra.items()]
    shorter = [
        call._replace(**{x: getattr(call, x)[:-1]})
        for x in extra
        if len(getattr(call, x)) > (x != "options")
    ]
    found = iter(errors([call, *retyped, *emptied, *longer, *shorter]))

    assert next(found) is None
    pattern = r"`(\w+)` is (?:int|float)32, but expected {}\."
    names = [re.match(pattern.format(x.dtype), next(found))[1] for x in present.values()]
    assert len(set(names)) == len(names)
    for name in names[: len(emptied)]:
        error = next(found)
        assert name in OPTIONAL or error.startswith(f"`{name}` has shape [0], but expected it not")
    for kind in extra:
        count = len(getattr(call, kind))
        assert next(found).startswith(f"`{kind}` has length {count + 1}, but expected {count}.")
    for error in found:
        assert re.match(r"`\w+` was not passed", error)


@pytest.mark.parametrize("kernel", KERNELS)
def test_wrong_sizes(kernel):
    call, grown = recorded()[kernel], []
    for at, x in call.present().items():
        shape = x.shape or (1,)
        # Sums by channel take any number of rows.
        sums_rows = at == 0 and kernel in ("channel_sum", "batch_norm_stats")
        for axis in range(len(shape))[-1 if sums_rows else 0 :]:
            larger = (*shape[:axis], shape[axis] + 101, *shape[axis + 1 :])
            grown.append(call.with_array(at, larger, x.dtype))
    for wrong, error in zip(grown, errors(grown), strict=True):
        assert re.search(r"`\w+`", error or ""), wrong


def test_a_kernel_that_is_unknown_and_an_option_out_of_range():
    call = recorded()["conv"]
    unknown, no_groups = errors(
        [call._replace(kernel="convolve"), call._replace(options=[0, *call.options[1:]])]
    )
    assert unknown.startswith("expected the name of a registered kernel.")
    assert no_groups.startswith("`groups` is 0, but expected at least 1.")
