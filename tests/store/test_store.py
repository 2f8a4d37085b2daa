import os
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy

import burnjax as bj
from burnjax import nn, store
from burnjax.store.formats.safetensors_file import write_tensors
from tests.helpers import assert_trees_equal, drawn, make_block, make_tied, normal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_round_trips(key, path, dtype):
    block = make_block(key).map(lambda id, array: (array + 1).astype(dtype))
    store.save(block, path)
    assert_trees_equal(store.load(block.map(lambda id, array: array * 0), path), block)


@pytest.mark.parametrize(
    ("suffix", "layout", "count"),
    [(".safetensors", "burn", 1), (".safetensors", "flax", 2), (".bpk", "burn", 2)],
)
def test_a_tie_is_stored_once_only_in_our_own_files(path, suffix, layout, count):
    store.save(make_tied(), path := path.with_suffix(suffix), layout=layout, precision="half")
    assert [x.dtype for x in store.read(path).values()] == [np.float16] * count
    loaded = store.load(jax.eval_shape(make_tied), path)
    assert loaded.embedding is loaded.head.weight
    assert_trees_equal(loaded, make_tied())


def test_equal_weights_give_equal_files(path):
    tensors = {'ü"\n\x01\x7f/': normal(3)}
    files = set()
    for _ in range(8):
        write_tensors(path, tensors, {"b": "é", "a": "\t"})
        files.add(path.read_bytes())
    assert len(files) == 1
    assert_trees_equal(store.read(path), tensors)


def test_weights_that_differ_do_not_load_into_a_tie():
    with pytest.raises(bj.InputError, match="differ, but the module ties them"):
        store.load(
            make_tied(), {"embedding": normal(2, 2), "head.weight": -normal(2, 2)}, layout="burn"
        )


class TestMatching:
    @pytest.fixture
    def block(self, key):
        return drawn(lambda: make_block(key))

    def test_a_failure_lists_everything_with_the_likely_match(self, block):
        record = block.into_record() | {"linear.weight": normal(4, 3)}
        record["norm.gama"] = record.pop("norm.gamma")
        with pytest.raises(bj.InputError) as raised:
            store.load(block, record)
        assert str(raised.value).splitlines()[1:4] == [
            "  'linear.weight' has shape (4, 3), but the model needs (4, 4).",
            "  'norm.gamma' is missing. Is it 'norm.gama'?",
            "  'norm.gama' is unexpected.",
        ]

    def test_a_partial_load_reports_or_warns_and_needs_something_to_load(self, block):
        record, reports = {"norm.gamma": normal(4), "norm.beta": normal(5), "x": normal(1)}, []
        loaded = store.load(block, record, partial=True, on_report=reports.append)
        assert_trees_equal(loaded, block.with_params({"norm.gamma": normal(4)}))
        (report,) = reports
        assert (report.loaded, report.wrong_shape) == (("norm.gamma",), ("norm.beta",))
        assert (report.unexpected, len(report.missing)) == (("x",), 3)
        with pytest.warns(UserWarning, match="'linear.weight' is missing"):
            store.load(block, record, partial=True)
        with pytest.raises(bj.InputError, match="0 arrays fit"):
            store.load(block, {"x": normal(1)}, partial=True)

    def test_a_key_renames_and_skips(self, block):
        tree = {"model": {"dense.weight": normal(4, 4), "extra": normal(1)}, "other": normal(1)}
        options = {"rename": [("^dense", "linear")], "skip": ["norm.*", "extra"], "layout": "burn"}
        loaded = store.load(block, tree, top_level_key="model", **options)
        assert_trees_equal(loaded, block.with_params({"linear.weight": normal(4, 4)}))

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({}, "under 'model': pass that as top_level_key"),
            ({"top_level_key": "modle"}, "Did you mean 'model'"),
            ({"rename": [("gamma", "beta")]}, "rename turns both"),
            ({"rename": [("(", "")]}, "cannot rename"),
            ({"skip": ["nrom.*"]}, "matches nothing"),
        ],
    )
    def test_a_bad_option_is_explained(self, block, options, message):
        with pytest.raises(bj.InputError, match=message):
            store.load(block, {"model": block.into_record()}, layout="burn", **options)


@pytest.mark.parametrize("suffix", [".safetensors", ".bpk"])
def test_loading_holds_about_one_copy_of_the_weights(path, suffix):
    model = nn.Sequential([nn.Linear(bj.Param(normal(256, 256))) for _ in range(16)])
    store.save(model, path := path.with_suffix(suffix))
    tracemalloc.start()
    store.load(model, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * path.stat().st_size


def test_a_killed_save_leaves_the_old_file(path):
    path.write_text("old")
    die = "import os, sys; os.fsync = lambda _: os._exit(9)"
    save = "import burnjax as bj; bj.store.save(bj.nn.Relu(), sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", f"{die}; {save}", path]).returncode == 9
    assert path.read_text() == "old"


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
