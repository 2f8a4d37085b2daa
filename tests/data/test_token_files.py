import tracemalloc

import numpy as np
import pytest

from burnjax import InputError, data
from burnjax.data.sampler import LazyPermutation

TOKENS = np.arange(200) * 7 % 500


def load(path, length=4, **options):
    return data.load_tokens(path, length, **{"dtype": "uint16", "vocab_size": 500, **options})


def windows(dataset):
    return np.array([dataset[at] for at in range(len(dataset))]).tolist()


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000, 4097])
def test_the_shuffle_is_a_permutation(count):
    order = LazyPermutation(count, np.random.default_rng(0))
    assert sorted(order[:].tolist()) == list(range(count))
    assert order[count // 2 : count + 5].tolist() == order[:].tolist()[count // 2 :]


def test_the_shuffle_mixes_as_a_random_one_does():
    orders = np.array([LazyPermutation(300, np.random.default_rng(x))[:] for x in range(100)])
    assert abs(np.corrcoef(np.tile(np.arange(300), 100), orders.ravel())[0, 1]) < 0.02
    assert abs(np.diff(orders)).mean() == pytest.approx(301 / 3, 0.02)
    assert len(set(orders[:, 0])) > 70


def test_every_kind_of_file_gives_the_same_windows(tmp_path):
    TOKENS.astype("<u2").tofile(tmp_path / "bare.bin")
    np.save(tmp_path / "rows.npy", TOKENS.astype(">i4").reshape(10, 20))
    for magic, dtype in (20240520, "<u2"), (20240801, "<u4"):
        header = np.pad(np.int32([magic, 1, len(TOKENS)]), (0, 253))
        (tmp_path / f"{magic}.bin").write_bytes(header.tobytes() + TOKENS.astype(dtype).tobytes())
    for path in tmp_path.iterdir():
        corpus = load(path, valid_fraction=0.1)
        assert windows(corpus.train) == [TOKENS[at : at + 5].tolist() for at in range(0, 176, 4)]
        assert windows(corpus.valid) == [TOKENS[at : at + 5].tolist() for at in range(180, 196, 4)]


def test_a_folder_keeps_its_files_for_validation_and_testing_out_of_training(tmp_path):
    names = "latest_0.bin", "latest_1.bin", "web_val_0.bin", "test.bin", "meta.pkl"
    for number, name in enumerate(names):
        np.full(10, number + 10, np.uint16).tofile(tmp_path / name)
    corpus = load(tmp_path, max_valid_tokens=5)
    assert windows(corpus.train) == [[10] * 5] * 2 + [[11] * 5] * 2
    assert windows(corpus.valid) == [[12] * 5]
    assert "test.bin" in corpus.notes[0]
    (tmp_path / "web_val_0.bin").unlink()
    corpus = load(tmp_path, 1, valid_fraction=0.6)
    assert (len(corpus.train), len(corpus.valid)) == (7, 1 + 9)


def test_a_huge_file_opens_shuffles_and_skips_in_little_memory(tmp_path):
    with (path := tmp_path / "huge.bin").open("wb") as file:
        file.truncate(40 * 10**9)
    tracemalloc.start()
    loader = data.DataLoader(load(path, 16).train, 8, shuffle=True)
    batch, peak = next(loader.epoch(3, skip=10**8)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batch.shape, len(loader)) == ((8, 17), (2 * 10**10 - 2**20 - 1) // 16 // 8 + 1)
    assert peak < 10**6
    assert {*loader.order(0)[0]}.isdisjoint(loader.order(1)[0])


def test_a_token_outside_the_vocabulary_is_named_by_its_file_and_offset(tmp_path):
    tokens = np.ones(5000, np.uint16)
    tokens[4321] = 500
    tokens.tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=r"a\.bin has the token 500 at offset 4321 \(byte 8642\)"):
        list(data.DataLoader(load(tmp_path).train, 64))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TOKENS.astype("<u4"), {}, "every second token .* wider dtype"),
        (TOKENS.astype("<u2"), {"dtype": "uint32"}, "its dtype is uint32"),
        (TOKENS.astype("<u2"), {"dtype": None}, "Set dtype"),
        (TOKENS.astype("<u2"), {"dtype": "float32"}, "expected one of uint8"),
        (TOKENS.astype("<u2"), {"vocab_size": None}, "Set vocab_size"),
        (np.ones(9, np.uint8), {}, "9 bytes"),
        (np.ones(9, np.uint16), {}, "too short"),
        (np.ones(0, np.uint16), {}, "too short"),
    ],
)
def test_bad_files_are_explained(tmp_path, content, options, message):
    content.tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.bin", **options)


def test_so_are_files_of_other_things(tmp_path):
    np.save(tmp_path / "floats.npy", np.ones(99))
    (tmp_path / "book.txt").write_text("Words.")
    for name, message in ("floats.npy", "integers"), ("book.txt", "tokenize"), ("no", "no file"):
        with pytest.raises(InputError, match=message):
            load(tmp_path / name)
