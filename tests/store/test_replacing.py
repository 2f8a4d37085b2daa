"""A file that is replaced keeps its mode, and a link stays one."""

import os
import stat
import threading

import numpy as np
import pytest

import burnjax as bj
from burnjax import nn, store
from burnjax._utils.files import move_with_companions, write_atomically


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", ["x.safetensors", "x.bpk"])
@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o444])
def test_a_save_keeps_the_mode_and_the_link(name, wanted, tmp_path):
    (tmp_path / "real").mkdir()
    (link := tmp_path / name).symlink_to(f"real/{name}")
    store.save(nn.Linear(bj.Param(np.zeros((1, 1)))), link)
    (plain := tmp_path / "plain").touch()
    real = tmp_path / "real" / name
    assert mode(real) == mode(plain)
    real.chmod(wanted)
    store.save(nn.Linear(bj.Param(np.ones((1, 1)))), link)
    assert (link.is_symlink(), mode(real), store.read(real)["weight"].item()) == (True, wanted, 1)
    assert list(real.parent.iterdir()) == [real]


def test_no_one_else_can_read_a_private_file_while_it_is_written(tmp_path):
    (path := tmp_path / "x").touch(0o600)
    write_atomically(path, (b"%o " % mode(x) for _ in "a" for x in tmp_path.iterdir()))
    assert path.read_text() == "600 600 "


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "x")
    (writer := threading.Thread(target=write_atomically, args=(path, "text"))).start()
    assert path.read_text() == "text"
    writer.join()
    assert path.is_fifo()


@pytest.mark.parametrize("wanted", [None, 0o640])
def test_a_model_and_its_external_data_get_one_mode(wanted, tmp_path):
    (made := tmp_path / "made").mkdir()
    (made / "x.onnx").touch(0o644)
    (made / "x.onnx.data").touch(0o600)
    (plain := tmp_path / "plain").touch()
    if wanted:
        (tmp_path / "x.onnx").touch(wanted)
    move_with_companions(made / "x.onnx", tmp_path / "x.onnx")
    assert [mode(x) for x in tmp_path.glob("x.*")] == [wanted or mode(plain)] * 2
