"""Building the library: once, safely, and not at all where that cannot be."""

import concurrent.futures
import logging
import os
import platform
import shutil
import subprocess
import sys
import time

import pytest

import burnjax as bj
from burnjax._utils.logging import logger
from burnjax.ops.backends.xla.native import build, library

# The loader itself, without its memory of the first result.
load = library.load.__wrapped__


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, "burnjax")
    return caplog


@pytest.fixture
def source(native, tmp_path, monkeypatch):
    """A source that compiles at once, and an empty cache."""
    (tmp_path / "csrc").mkdir()
    file = tmp_path / "csrc" / "entry.cc"
    start = 'extern "C" __attribute__((visibility("default"))) void burnjax_'
    file.write_text(f"{start}run() {{}}\n{start}pool_xla_buffers() {{}}")
    monkeypatch.setattr(build, "SOURCE", file.parent)
    monkeypatch.setenv("BURNJAX_CACHE", str(tmp_path / "cache"))
    return file


def test_it_builds_once_for_each_source_compiler_and_jaxlib(source, messages, monkeypatch):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        paths = set(pool.map(lambda _: load().path, range(3)))
    assert (len(paths), len(messages.messages)) == (1, 1)
    source.write_text(source.read_text() + "\n")
    paths.add(load().path)
    monkeypatch.setenv("CXX", " ".join([*build.find_compiler(), "-DOTHER"]))
    paths.add(load().path)
    monkeypatch.setattr(build.importlib.metadata, "version", lambda package: "99")
    paths.add(load().path)
    assert len(paths) == len(messages.messages) == 4


@pytest.mark.parametrize(("name", "size"), [("so", 0), ("so", 2000), ("sha256", 9)])
def test_a_damaged_library_is_built_again(source, messages, name, size):
    compiler = build.find_compiler()
    path = build.cached_library(compiler, build.host_instruction_sets(compiler)[0])
    whole = path.stat().st_size
    os.truncate(path.with_suffix(f".{name}"), size)
    assert load().path == load().path == path
    assert (path.stat().st_size, len(messages.messages)) == (whole, 2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Needs an x86 CPU.")
@pytest.mark.parametrize("name", ["AMD64", "amd64"])
def test_windows_and_freebsd_have_other_names_for_x86(native, monkeypatch, name):
    monkeypatch.setattr(platform, "machine", lambda: name)
    assert native.instruction_set in build.host_instruction_sets(build.find_compiler())


def test_a_compilers_path_on_windows_keeps_its_folders(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setenv("CXX", r'"C:\Program Files\g++" -w')
    assert build.find_compiler() == ["C:/Program Files/g++", "-w"]


_STUCK = """
import pathlib, sys, time
from burnjax.ops.backends.xla.native import build, library
build.SOURCE = pathlib.Path(sys.argv[1])
def half_written(path, contents):
    path.with_name(".kernels.so.0123abcd.tmp").write_bytes(contents[:99])
    time.sleep(99)
build.write_atomically = half_written
library.load()
"""


@pytest.mark.slow
def test_a_killed_build_holds_up_no_other(source, tmp_path):
    with subprocess.Popen([sys.executable, "-c", _STUCK, source.parent]) as process:
        while not list(tmp_path.rglob("*.tmp")):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert load().path.exists()
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_failed_build_says_why_in_one_line(source, messages):
    source.write_text("#error No good.")
    assert "No good." in load()
    assert messages.messages[-1].startswith("Running without the native CPU kernels")
    assert "\n" not in messages.messages[-1]


def test_a_cache_that_cannot_be_written_is_named(source, tmp_path, messages):
    (tmp_path / "cache").write_text("")
    assert str(tmp_path / "cache") in load()
    assert "BURNJAX_CACHE" in messages.text


@pytest.mark.parametrize(("compiler", "reason"), [("", "no C++ compiler"), ("g--", "'g--'")])
def test_without_a_compiler(compiler, reason, messages, monkeypatch):
    monkeypatch.setenv("BURNJAX_NATIVE", "1")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert reason in load()
    assert len(messages.messages) == 1


def test_the_variable_turns_them_off_in_silence(messages, monkeypatch):
    monkeypatch.setenv("BURNJAX_NATIVE", "0")
    assert (load(), messages.messages) == ("BURNJAX_NATIVE is 0", [])
    monkeypatch.setenv("BURNJAX_NATIVE", "off")
    with pytest.raises(bj.InputError, match="'off', but expected one of 0, 1, avx512"):
        load()


def test_an_instruction_set_that_the_cpu_lacks_is_not_run(native, monkeypatch):
    foreign = "avx2" if native.instruction_set == "neon" else "neon"
    monkeypatch.setenv("BURNJAX_NATIVE", foreign)
    assert load() == f"this CPU has no {foreign}"
