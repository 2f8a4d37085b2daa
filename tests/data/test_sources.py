import dataclasses
import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest

import burnjax as bj
from burnjax import data
from burnjax.data.vision import mnist
from tests.helpers import write_idx_folder


def test_the_digits_are_all_there_and_split_without_overlap():
    digits = data.load_digits()
    images, labels = map(np.concatenate, zip(digits.train[:], digits.test[:], strict=True))
    assert (len(digits.train), len(digits.test)) == (1438, 359)
    assert np.unique(images, axis=0).shape == (1797, 1, 8, 8)
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


@pytest.fixture
def served(tmp_path):
    return tmp_path / "served" / "good"


@pytest.fixture
def requests(tmp_path, served, monkeypatch):
    """Point both data sets at a server on loopback, whose first mirror has no files."""
    paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            paths.append(self.path)

    names = write_idx_folder(served, gzipped=True)
    checksums = [hashlib.sha256((served / f"{name}.gz").read_bytes()).hexdigest() for name in names]
    handler = functools.partial(Handler, directory=served.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        mirrors = [f"http://127.0.0.1:{server.server_port}/{name}" for name in ("empty", "good")]
        for name in ("MNIST", "FASHION_MNIST"):
            local = {
                "mirrors": mirrors,
                "checksums": checksums,
                "system_folder": tmp_path / "system",
            }
            monkeypatch.setattr(mnist, name, dataclasses.replace(getattr(mnist, name), **local))
        monkeypatch.setenv("BURNJAX_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield paths
        server.shutdown()


@pytest.mark.parametrize(
    ("load", "first"), [(data.load_mnist, "0"), (data.load_fashion_mnist, "T-shirt/top")]
)
def test_a_download_falls_back_on_the_next_mirror_and_is_cached(requests, load, first):
    assert load().classes[0] == first
    assert len(requests) == 8
    assert len(load().train) == 60
    assert len(requests) == 8


def test_a_damaged_cache_is_mended(requests, tmp_path):
    data.load_mnist()
    (tmp_path / "cache/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert len(data.load_mnist().test) == 15
    assert requests[8:] == [f"/{mirror}/t10k-labels-idx1-ubyte.gz" for mirror in ("empty", "good")]


def test_a_wrong_checksum_caches_nothing(requests, served, tmp_path):
    (served / "train-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(bj.InputError, match=r"(?s)404.*checksum.*give its path"):
        data.load_mnist()
    assert not (tmp_path / "cache").exists()


def test_a_local_copy_spares_the_download(requests, served, tmp_path):
    assert len(data.load_mnist(served).train) == 60
    write_idx_folder(tmp_path / "system", gzipped=True)
    assert len(data.load_fashion_mnist().train) == 60
    with pytest.raises(bj.InputError, match="nowhere"):
        data.load_mnist(tmp_path / "nowhere")
    assert requests == []
