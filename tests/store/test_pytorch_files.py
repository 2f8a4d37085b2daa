"""What people really pass to `torch.save`."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import burnjax as bj
from burnjax import store
from burnjax.store.formats import inert_pickle
from tests.helpers import assert_trees_equal, needs_torch
from tests.store.samples import save_checkpoint, zipped


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.pt"


@needs_torch
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("x.ckpt", {}),
        ("x.pth.tar", {"_use_new_zipfile_serialization": False}),
        ("x.pt.tar", {"pickle_protocol": 4}),
        ("x.pt", {"pickle_protocol": 5}),
    ],
)
def test_the_weights_of_a_training_checkpoint_are_read(tmp_path, name, options):
    weights = save_checkpoint(tmp_path / name, **options)
    assert_trees_equal(store.read(tmp_path / name), weights)


@needs_torch
def test_views_and_rarer_dtypes_have_pytorchs_values(path):
    import torch

    z, marked = torch.tensor([1 + 2j, 3 - 4j]), torch.tensor([1.0, 2.0])
    marked.note = "Pickled as a subclass is."
    tensors = {"z": z, "conjugate": z.conj(), "negative": z.clone().conj().imag, "marked": marked}
    assert tensors["negative"].is_neg()
    for name in ("float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz", "uint32", "uint64"):
        tensors[name] = torch.tensor([[0.0, 1], [2, 6]]).to(getattr(torch, name))[1:].T
    torch.save(tensors, path)
    assert {x: y.tolist() for x, y in store.read(path).items()} == {
        x: y.tolist() for x, y in tensors.items()
    }
    assert store.read(path)["float8_e5m2"].dtype.name == "float8_e5m2"


@needs_torch
def test_an_unknown_dtype_is_named_and_not_called_damage(path):
    import torch

    torch.save({"a": torch.zeros(2, dtype=torch.uint8).view(torch.bits8)}, path)
    with pytest.raises(bj.InputError, match=r"'a' has the dtype 'torch.bits8'.* as floats\.$"):
        store.read(path)


@needs_torch
def test_tensors_inside_an_object_are_not_left_out_in_silence(path):
    import torch

    torch.save(torch.nn.Linear(1, 1), path)
    with pytest.raises(bj.InputError, match=r"inside 'torch.nn.*Linear', .*model.state_dict\(\)"):
        store.read(path)
    torch.save({"dense": torch.ones(1), "graph": torch.eye(2).to_sparse()}, path)
    with pytest.warns(UserWarning, match="sparse_tensor' at 'graph'"):
        assert list(store.read(path)) == ["dense"]


@needs_torch
def test_keys_that_are_not_strings_name_their_tensors(path):
    import torch

    x = torch.ones(1)
    torch.save({0: x, (1, "a"): x, "losses": [0.5] * 2000}, path)
    assert list(store.read(path)) == ["0", "(1, 'a')"]
    torch.save({0: x, "0": x}, path)
    with pytest.raises(bj.InputError, match="holds '0' twice"):
        store.read(path)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_in_a_file_runs(path):
    content = pickle.dumps({"hook": Toucher(touched := path.with_name("touched"))})
    path.write_bytes(zipped(content))
    assert store.read(path) == {}
    assert not touched.exists()
    pickle.loads(content)
    assert touched.exists()


def test_python_2s_ordered_dict_gives_its_items(path):
    storage = b"(U\7storagectorch\nByteStorage\nU\x010U\3cpuL2L\nNtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\0K\2\x85K\1\x85tR"
    content = b"ccollections\nOrderedDict\n]](U\1w" + tensor + b"ea\x85R."
    path.write_bytes(zipped(content, **{"data/0": b"\3\4"}))
    assert_trees_equal(store.read(path), {"w": np.uint8([3, 4])})


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_values_are_unpickled_as_python_does(path, protocol):
    shared = [1, -(2**70), 0.5, None, True, False, "ü\n"]
    value = {
        "a": shared,
        "b": (shared, (), (1,), (1, 2), (1, 2, 3, 4)),
        "c": {"d": list(range(2000))},
    }
    path.write_bytes(pickle.dumps(value, protocol) + b"rest")
    with path.open("rb") as file:
        assert inert_pickle.load(file) == value
        assert file.read() == b"rest"
