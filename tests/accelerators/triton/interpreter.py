"""Stands in for jax-triton: runs each kernel in Triton's interpreter, and checks its addresses.

The interpreter's arithmetic is silently wrong in bfloat16, so tests use float32 and float16.
"""

import contextlib
import threading
from unittest import mock

import jax
import numpy as np
import triton
from jax.experimental.buffer_callback import buffer_callback
from triton.runtime import interpreter

_ONE_AT_A_TIME = threading.Lock()  # The interpreter patches Triton's modules while it runs.
_INTERPRETED = {}


class _Buffer:
    """As much of a tensor as the interpreter needs."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype.name

    def data_ptr(self):
        return self.array.ctypes.data


def triton_call(*, kernel, grid, out_type, input_output_aliases, **given):
    arguments = {name: given[name] for name in kernel.arg_names if name in given}
    arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array)}
    written = [kernel.arg_names[0]] * len(input_output_aliases)
    written += [name for name in kernel.arg_names if name not in arguments]
    constants = {name: x for name, x in arguments.items() if name not in arrays}

    def run(context, outputs, inputs):
        results = dict(zip(written, map(np.asarray, outputs), strict=True))
        buffers = {name: np.asarray(x) for name, x in inputs.items()}
        for name, result in results.items():
            result[...] = buffers.get(name, np.nan)  # So that what is never written shows.
        buffers |= results
        with _ONE_AT_A_TIME, _checking(buffers, results), np.errstate(all="ignore"):
            pointers = {name: _Buffer(x) for name, x in buffers.items()}
            _interpreted(kernel)[grid](**constants, **pointers)

    return buffer_callback(run, out_type)(arrays)


def _interpreted(function):
    return _INTERPRETED.setdefault(function.fn, interpreter.InterpretedFunction(function.fn))


@contextlib.contextmanager
def _checking(buffers, results):
    builder, stored = interpreter.interpreter_builder, set()
    load, store = builder.create_masked_load, builder.create_masked_store

    def addresses(pointers, mask, allowed):
        found = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        spans = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in allowed.values()]
        is_inside = not found.size or any(a <= found.min() and found.max() < b for a, b in spans)
        assert is_inside, "An address is outside the arrays."
        return found.ravel().tolist()

    def checked_load(pointers, mask, *rest):
        addresses(pointers, mask, buffers)
        return load(pointers, mask, *rest)

    def checked_store(pointers, value, mask, *rest):
        found = addresses(pointers, mask, results)
        assert stored.isdisjoint(found), "A place is written twice, which on a card is a race."
        stored.update(found)
        return store(pointers, value, mask, *rest)

    def call(function, *args, **kwargs):
        return _interpreted(function).rewrite()(*args, **kwargs)

    executor = {"_init_args_hst": lambda _, *both: both, "_restore_args_dev": lambda *_: None}
    with (
        mock.patch.multiple(
            builder, create_masked_load=checked_load, create_masked_store=checked_store
        ),
        mock.patch.multiple(interpreter.GridExecutor, **executor),
        mock.patch.object(triton.JITFunction, "__call__", call),
    ):
        # What TRITON_INTERPRET=1 would do for Triton's own functions, such as `tl.zeros`.
        scope = interpreter._patch_lang(triton.language.zeros.fn)
        try:
            yield
        finally:
            scope.restore()
