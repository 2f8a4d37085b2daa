import os

import numpy as np
import pytest
import safetensors.numpy

import burnjax as bj
from burnjax import nn, store
from burnjax.store.tensor_file import write_tensors
from tests.helpers import assert_trees_equal, make_block, make_tied, normal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_round_trips(key, path, dtype):
    block = make_block(key).map(lambda id, array: (array + 1).astype(dtype))
    store.save(block, path)
    assert_trees_equal(store.load(block.map(lambda id, array: array * 0), path), block)


def test_a_tie_is_stored_once(path):
    store.save(make_tied(), path)
    assert list(store.read(path)) == ["embedding"]


def test_strided_and_scalar_arrays_are_written_whole(path):
    tensors = {"transposed": normal(2, 3).T, "scalar": np.array(1.5, np.float32)}
    write_tensors(path, tensors, {})
    assert_trees_equal(store.read(path), tensors)


def test_a_failed_save_leaves_the_old_file(key, path, monkeypatch):
    store.save(make_tied(), path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*/model\.safetensors"):
        store.save(make_block(key), path)
    assert list(path.parent.iterdir()) == [path]
    assert list(store.read(path)) == ["embedding"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "Cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "Cannot read"),
        (lambda path: store.save(make_tied(), path), "'weight' is missing"),
        (lambda path: safetensors.numpy.save_file(store.read(path), path), "laid out"),
        (lambda path: write_tensors(path, {}, {"burnjax_format": "2"}), "Upgrade"),
    ],
)
def test_every_error_names_the_file(key, path, spoil, message):
    layer = nn.LinearConfig(2, 2).init(key)
    store.save(layer, path)
    spoil(path)
    with pytest.raises(bj.InputError, match=message) as raised:
        store.load(layer, path)
    assert str(path) in str(raised.value)
