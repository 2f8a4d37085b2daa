"""Compiling the shared library, once for each source, compiler, jaxlib and instruction set."""

import concurrent.futures
import hashlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import filelock
import jax

from burnjax._utils.files import cache_dir, remove_unfinished, write_atomically
from burnjax._utils.logging import logger

SOURCE = Path(__file__).parent / "csrc"

# From best to worst: the flag that targets each, and the macros that show that a CPU has it.
# Fixed targets give the same bits on all CPUs of a kind, which -march=native would not.
# Only AMD has SSE4A. Intel's dot product of bfloat16 is slower than two products of float32.
INSTRUCTION_SETS = {
    "avx512_bf16": ("-march=cooperlake", ["__AVX512BF16__", "__AVX512VNNI__", "__SSE4A__"]),
    "avx512": ("-march=skylake-avx512", ["__AVX512F__", "__AVX512BW__", "__AVX512VL__"]),
    "avx2": ("-march=haswell", ["__AVX2__", "__FMA__", "__BMI2__"]),
    "neon_bf16": ("-march=armv8.2-a+bf16", ["__ARM_FEATURE_BF16_VECTOR_ARITHMETIC"]),
    "neon": ("-march=armv8-a", ["__aarch64__"]),
}
_HOST_FLAGS = {"x86_64": ["-march=native"], "amd64": ["-march=native"], "aarch64": ["-mcpu=native"]}
_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread"]


class BuildError(Exception):
    """Its message is a clause that says why there is no library."""


def find_compiler() -> list[str]:
    given = os.environ.get("CXX", "")
    if command := shlex.split(given.replace("\\", "/") if sys.platform == "win32" else given):
        if not shutil.which(command[0]):
            raise BuildError(f"CXX names the compiler {command[0]!r}, which was not found")
        return command
    if found := next(filter(shutil.which, ["c++", "g++", "clang++"]), None):
        return [found]
    raise BuildError("no C++ compiler was found. Install g++ or clang++, or name one in CXX")


def host_instruction_sets(compiler: Sequence[str]) -> list[str]:
    target = _HOST_FLAGS.get(platform.machine().lower(), [])
    macros = _run([*compiler, *target, "-dM", "-E", "-x", "c++", os.devnull]).split()
    return [name for name, (_, needs) in INSTRUCTION_SETS.items() if set(needs) <= set(macros)]


def cached_library(compiler: Sequence[str], instruction_set: str) -> Path:
    command = [*compiler, *_FLAGS, INSTRUCTION_SETS[instruction_set][0]]
    key = hashlib.sha256(
        repr(
            (command, _run([*compiler, "--version"]), importlib.metadata.version("jaxlib"))
        ).encode()
    )
    for file in sorted(SOURCE.iterdir()):
        key.update(file.read_bytes())
    path = cache_dir() / "kernels" / f"{instruction_set}-{key.hexdigest()[:16]}" / "kernels.so"
    if not _is_whole(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BuildError(f"{error}. Name a folder for them in BURNJAX_CACHE") from None
        with filelock.FileLock(path.with_suffix(".lock")):  # The system frees it after a kill.
            if not _is_whole(path):
                logger.info("Compiling the native CPU kernels. It takes about 30 seconds, once.")
                remove_unfinished(path.parent)
                write_atomically(path, library := _compile(command))
                write_atomically(path.with_suffix(".sha256"), hashlib.sha256(library).hexdigest())
    return path


def _is_whole(path: Path) -> bool:
    """Loading a library that was cut short, as by a copy onto a full disk, kills the process."""
    try:
        found = hashlib.sha256(path.read_bytes()).hexdigest().encode()
        return found == path.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def _compile(command: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="burnjax-") as folder:

        def compile_file(source: Path) -> str:
            target = f"{folder}/{source.stem}.o"
            _run([*command, "-isystem", jax.ffi.include_dir(), "-c", str(source), "-o", target])
            return target

        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_file, sorted(SOURCE.glob("*.cc"))))
        library = Path(folder) / "kernels.so"
        _run([*command, "-shared", *objects, "-o", str(library)])
        return library.read_bytes()


def _run(command: Sequence[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed: {reason.strip():.300}")
    return done.stdout
