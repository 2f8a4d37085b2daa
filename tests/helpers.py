"""Small modules and files that several test files share."""

import contextlib
import gzip
import importlib.util
import struct

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import nn, ops

needs_torch = pytest.mark.skipif(
    importlib.util.find_spec("torch") is None, reason="Needs PyTorch. Install burnjax[torch]."
)
downloads = pytest.mark.downloads
BACKENDS = ["xla", "reference", "ndarray", pytest.param("tch", marks=needs_torch)]


class Block(bj.Module):
    linear: nn.Linear
    norm: nn.BatchNorm
    drop: nn.Dropout

    def forward(self, x):
        return self.drop(ops.gelu(self.norm(self.linear(x))))


def make_block(key, width=4, dropout=0.5):
    return Block(
        nn.LinearConfig(width, width, bias=False).init(key),
        nn.BatchNormConfig(width).init(),
        nn.DropoutConfig(dropout).init(),
    )


class Tied(bj.Module):
    embedding: bj.Param
    head: nn.Linear

    def forward(self, token):
        return self.head.weight.value @ self.embedding.value[token]


def make_tied():
    shared = bj.Param([[1.0, 2.0], [3.0, -1.0]])
    return Tied(shared, nn.Linear(shared))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def drawn(init, dtype=np.float32, scale=0.5):
    """The module that `init()` makes, with NumPy's draws as weights, which need no compiling."""
    rng = np.random.default_rng(0)

    def draw(path, like):
        values = (scale * rng.standard_normal(like.shape)).astype(dtype)
        is_positive = path[-1].name.endswith(("gamma", "running_var", "weights"))
        return jax.device_put(0.5 + abs(values) if is_positive else values)

    return jax.tree.map_with_path(draw, jax.eval_shape(init))


def assert_trees_equal(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def assert_trees_close(actual, expected, tolerance=1e-5):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)

    jax.tree.map(check, actual, expected)


@contextlib.contextmanager
def compilations():
    """Yield a list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def idx_bytes(array, code=0x08):
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx_folder(folder, gzipped=False):
    """Three classes of 6x6 images, each with one bright row. Returns the arrays by file name."""
    rng = np.random.default_rng(0)
    arrays = {}
    for part, count in (("train", 60), ("t10k", 15)):
        labels = (np.arange(count) % 3).astype(np.uint8)
        images = rng.integers(0, 50, (count, 6, 6), np.uint8)
        images[np.arange(count), labels * 2] = 255
        arrays |= {f"{part}-images-idx3-ubyte": images, f"{part}-labels-idx1-ubyte": labels}
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        content = gzip.compress(idx_bytes(array)) if gzipped else idx_bytes(array)
        (folder / (f"{name}.gz" if gzipped else name)).write_bytes(content)
    return arrays


def assert_close_by_norm(actual, expected):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == theirs.shape
        error, size = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
        assert error <= 1e-5 * size, f"Result {number} is off by {error / size:.2g}."


def assert_alike_on_explicit_axes(model, *inputs, **masks):
    """Compare both passes with one device's, on `jax.make_mesh`'s default mesh."""
    mesh = jax.make_mesh((2, 2), ("fsdp", "tensor"), devices=jax.devices()[:4])

    def energy(params, model, inputs, masks):
        output = model.with_params(params).apply(*inputs, key=jax.random.key(0), **masks)[0]
        return sum(jax.numpy.sin(x).sum() for x in jax.tree.leaves(output)), output

    def by_row(x):
        is_even = np.ndim(x) and len(x) % 2 == 0
        return jax.device_put(x, jax.P("fsdp") if is_even else jax.P())

    run = jax.jit(lambda model, *rest: jax.grad(energy, has_aux=True)(model.params(), model, *rest))
    expected = run(model, inputs, masks)
    with jax.set_mesh(mesh):
        found = run(bj.train.shard(model, mesh), *jax.tree.map(by_row, (inputs, masks)))
    assert_trees_close(found, expected, 1e-4)
