"""What the command prints, to a terminal or a pipe, and on Windows."""

import io
import json
import os
import re
import shutil
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from burnjax.cli import main, process
from burnjax.run.commands import info
from tests.cli.test_released import V1


@pytest.mark.parametrize("is_terminal", [False, True])
def test_control_characters_are_escaped_only_for_a_terminal(run, monkeypatch, is_terminal):
    shutil.copytree(V1 / "table", "run")
    stored = json.loads(Path("run/preprocessing.json").read_text())
    stored["classes"] = [f"\x1b[2J\x9b{name}" for name in stored["classes"]]
    Path("run/preprocessing.json").write_text(json.dumps(stored))
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    rows = run(["predict", "run", str(V1 / "new.csv")]).out
    error = run(["predict", "run", "\x1b[2J\x9b.csv"], status=2).err
    for text in (rows, error):
        assert ("\\x1b[2J\\x9b" if is_terminal else "\x1b[2J\x9b") in text
        assert ("\x1b" in text) != is_terminal


@pytest.fixture
def terminal(run, monkeypatch):
    def run_on_a_terminal(*arguments, **options):
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)
        return run(*arguments, **options)

    return run_on_a_terminal


@pytest.mark.skipif(sys.platform != "linux", reason="Needs any bytes in a file's name.")
def test_no_command_prints_a_paths_control_characters(terminal, capsys):
    name = "run\x1b[33m\udc9b"
    printed = terminal(["export", str(V1 / "table"), "--out", name], "--format bpk")
    assert printed.out == "run\\x1b[33m\\x9b/model.bpk\n"
    safetensors.numpy.save_file({"\x1b[33m": np.ones(1)}, "odd.safetensors")
    assert "\\x1b[33m" in terminal("inspect odd.safetensors").out
    with pytest.raises(SystemExit):
        terminal(["info", name])
    assert "unrecognized arguments: run\\x1b[33m" in capsys.readouterr().err


def test_nor_does_a_warning_or_a_traceback(monkeypatch, capsys):
    for name in ("retain_memory", "_use_compilation_cache"):
        monkeypatch.setattr(process, name, lambda: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with warnings.catch_warnings(action="always"):
        process.configure_process()
        warnings.warn("\x1b[33m", stacklevel=1)
    sys.excepthook(ValueError, ValueError("\x1b[34m"), None)
    printed = capsys.readouterr().err
    assert "Warning: \\x1b[33m" in printed
    assert "ValueError: \\x1b[34m" in printed


def test_a_closed_pipe_ends_the_command_quietly_without_sigpipe(monkeypatch):
    monkeypatch.delattr(signal, "SIGPIPE", raising=False)  # As on Windows.
    monkeypatch.setattr(info, "info", lambda: "x" * 10**5)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["info"]) == 141


def test_a_path_outside_the_locales_encoding_is_printed_as_utf_8(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["export", str(V1 / "table"), "--format=bpk", f"--out={tmp_path / '模型'}"]) == 0
    out.flush()
    assert "模型" in out.buffer.getvalue().decode()


# Those that Windows lacks, of the modules that the package uses.
POSIX_ONLY = re.compile(
    r"\bsignal\.SIG(?!INT|TERM|_)|\bimport (fcntl|resource|termios|pwd|grp|pty)\b"
    r"|\bos\.(fork|killpg|get[eu]*[ug]id|setsid|uname|sysconf|sched_|fchown|chown|pread|posix_"
    r"|statvfs|O_DIRECTORY|O_NOFOLLOW|O_NONBLOCK)|\bmmap\.(MADV|PROT|MAP)_"
)


def test_the_package_uses_no_name_that_windows_lacks():
    files = Path(process.__file__).parents[1].rglob("*.py")
    for file in files:
        text = file.read_text("utf-8")
        guarded = {f"os.{name}" for name in re.findall(r'hasattr\(os, "(\w+)"\)', text)}
        assert {found[0] for found in POSIX_ONLY.finditer(text)} <= guarded, file
