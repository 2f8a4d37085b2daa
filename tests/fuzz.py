"""Fuzz one of the project's parsers with atheris, on Linux. pytest does not collect this.

    python -m tests.fuzz {pt,bpk,record,idx} [libFuzzer's flags, or a saved input to run again]

A finding is a crash, a warning, 10 s or 1 GiB spent on an input, or an error that does not name the
file and say what is wrong with it. The seeds for `pt` need PyTorch.
"""

import dis
import gzip
import io
import json
import resource
import sys
import tempfile
import warnings
import zipfile
import zlib
from pathlib import Path

import atheris
import msgpack
import numpy as np

PARSERS = ["burnjax.store.formats", "burnjax.data.vision.idx"]
with atheris.instrument_imports(include=PARSERS):
    from burnjax import InputError, data, store
    from tests.helpers import idx_bytes
    from tests.store import samples

MEMORY_CAP = 2**30
FLAGS = ["-max_total_time=600", "-timeout=10", "-max_len=8192", "-print_final_stats=1"]
# Other libraries' errors whose words a user can follow, or which `parse_errors` words itself.
EXPLAINED = (
    *(zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, json.JSONDecodeError, UnicodeDecodeError),
    *(EOFError, RecursionError, NotImplementedError),  # The last is zipfile's, of a feature.
)


def written(path, content):
    path.write_bytes(content)
    return path


def saved(write, path, **options):
    write(path, **options)
    return path.read_bytes()


# Each target is a list of ways to read an input, with seeds for each. An input's first byte picks
# the way. Some ways wrap it in a valid archive, whose checksum would otherwise stop a mutation.


def pt(folder):
    path = folder / "x.pt"
    whole, legacy = (
        saved(samples.save_checkpoint, path, _use_new_zipfile_serialization=x) for x in (1, 0)
    )
    pickles = []
    for protocol in (4, 2):
        content = saved(samples.save_checkpoint, path, pickle_protocol=protocol)
        archive = zipfile.ZipFile(io.BytesIO(content))
        pickles.append(archive.read("x/data.pkl"))
    storages = {name[2:]: archive.read(name) for name in archive.namelist() if "/data/" in name}
    return [
        (lambda x: store.read(written(path, x)), [whole, legacy]),
        (lambda x: store.read(written(path, samples.zipped(x, **storages))), pickles),
    ]


def bpk(folder):
    path = folder / "x.bpk"
    seeds = [saved(samples.write, path), samples.unaligned_burnpack(samples.TENSORS)]
    return [(lambda x: store.read(written(path, x)), seeds)]


def record(folder):
    def way(name, wrap=bytes):
        return lambda x: store.read(written(folder / name, wrap(x)))

    listed = [
        samples.burn_record(lambda _, x=values: {"value": x, "shape": [1, 2]}, floats)
        for floats, values in [("f32", [1.5, -2.0]), ("f16", [0x3E00, 0xC000])]
    ]
    packed = [saved(samples.write, folder / "x.mpk"), *map(msgpack.packb, listed)]
    texts = [saved(samples.write, folder / "x.json"), *(json.dumps(x).encode() for x in listed)]
    return [
        (way("x.mpk"), packed),
        (way("x.json"), texts),
        (way("x.mpk.gz", gzip.compress), packed),
        (way("x.json.gz"), list(map(gzip.compress, texts))),
    ]


def idx(folder):
    def way(fuzzed):
        def read(content):
            for name, seeds in files.items():
                written(folder / name, content if name == fuzzed else seeds[0])
            data.load_idx(folder)

        return read

    files = {}
    for part in ("train", "t10k"):
        for name, x in [("images-idx3", np.ones((3, 2, 2))), ("labels-idx1", np.arange(3))]:
            seeds = [
                idx_bytes(x.astype(t), code) for t, code in [("u1", 8), ("i2", 11), ("f4", 13)]
            ]
            files[f"{part}-{name}-ubyte"] = [*seeds, gzip.compress(seeds[0])]
    return [(way(name), seeds) for name, seeds in files.items()]


def is_explained(error):
    """Whether the error was raised on purpose, and is not some TypeError that was merely caught."""
    if (cause := error.__context__) is None or isinstance(cause, EXPLAINED):
        return True
    if isinstance(cause, KeyError):  # Worded as "it lacks 'name'".
        return isinstance(cause.args[0], str)
    last = cause.__traceback__
    while last.tb_next:
        last = last.tb_next
    is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised and last.tb_frame.f_globals["__name__"].startswith("burnjax")


def main(target, *flags):
    scratch = tempfile.TemporaryDirectory(prefix="burnjax-fuzz-")
    folder, corpus = Path(scratch.name), Path(scratch.name, "corpus")
    ways = {"pt": pt, "bpk": bpk, "record": record, "idx": idx}[target](folder)
    corpus.mkdir()
    for number, (_, seeds) in enumerate(ways):
        for count, seed in enumerate(seeds):
            written(corpus / f"{number}-{count}", bytes([number]) + seed)

    def run(content):
        try:
            ways[sum(content[:1]) % len(ways)][0](content[1:])
        except InputError as error:
            if str(folder) not in str(error) or not is_explained(error):
                raise AssertionError(error) from error.__context__

    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".* has tensors inside")
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    has_input = any(not flag.startswith("-") for flag in flags)
    atheris.Setup([sys.argv[0], *FLAGS, *flags, *[str(corpus)] * (not has_input)], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
