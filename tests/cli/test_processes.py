"""Runs in processes of their own, which are killed, and which work together on loopback."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from burnjax import store
from tests.cli.methods import METHODS, write_method
from tests.helpers import assert_trees_close, write_idx_folder
from tests.train.helpers import lines_of, saved_steps

KILLS = int(os.environ.get("BURNJAX_KILLS", "2"))
CONFIG = """
data = {kind = "idx", path = "images"}
model = {kind = "convnet", channels = [3], hidden = []}
optimizer = {kind = "sgd", lr = 0.01, momentum = 0.9}
train = {batch_size = 7, accumulate = 2, checkpoint_every = 1, log_every = 1}
"""
PRETRAINING = """
data = {kind = "tokens", path = "tokens.bin", length = 8}
model = {kind = "qwen3", d_model = 8, d_ff = 8, n_heads = 2, n_layers = 1}
optimizer = {kind = "sgd", lr = 0.1, momentum = 0.9}
train = {batch_size = 6, epochs = 4, checkpoint_every = 1, log_every = 1}
"""


@pytest.fixture
def start(run, tmp_path):
    """Start `burnjax train`. Whatever still runs at the end is killed."""
    write_idx_folder(Path("images"))
    Path("run.toml").write_text(CONFIG)
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", "burnjax", "train", "run.toml", "--resume", *arguments]
            log = stack.enter_context(Path(f"{time.monotonic_ns()}.log").open("w"))
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | cache)
            process.said = Path(log.name).read_text
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def wait_until(condition, *processes):
    deadline = time.monotonic() + 180
    while not condition():
        for process in processes:
            assert process.poll() is None, process.said()
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def last_saved():
    return max(saved_steps(Path("run")), default=0)


def model_of(run):
    return store.read(Path(run, "model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [None, *(pytest.param(x, marks=pytest.mark.release) for x in METHODS)]
)
def test_a_run_killed_at_random_ends_bit_for_bit_the_same(run, start, method):
    options, rng = ["--set", f"train.epochs={10 * KILLS + 10}"], random.Random(0)
    if method is not None:
        write_method(method)
        options += ["--set=train.checkpoint_every=1", "--set=train.log_every=1"]
    run("train run.toml --out whole", options)
    for kill in range(KILLS):
        process, step = start("--out", "run", *options), last_saved() + rng.randint(2, 9)
        wait_until(lambda step=step: last_saved() >= step, process)
        if kill % 2:
            wait_until(lambda: any(Path("run/checkpoints").glob(".*.tmp")), process)
        else:
            time.sleep(rng.random() / 50)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert "Resuming after step" in run("train run.toml --out run --resume", options).err
    for name in ("model.safetensors", "metrics.jsonl", "summary.json"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()
    assert not list(Path("run").rglob("*.tmp"))


def start_two(start, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    shared = [coordinator, "--num-processes=2", "--out=run", *arguments]
    return [start(f"--process-id={number}", *shared) for number in (0, 1)]


def finish(processes):
    for process in processes:
        assert process.wait(180) == 0, process.said()


def assert_same_runs(actual, expected):
    assert_trees_close(model_of(actual), model_of(expected), 2e-6)
    assert lines_of(Path(actual)) == [pytest.approx(x, abs=1e-5) for x in lines_of(Path(expected))]


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize("method", ["full dpo", "full grpo"])
def test_two_processes_post_train_as_one(run, start, method):
    write_method(method)
    options = ["--set=train.epochs=1", "--set=optimizer.kind=sgd"]
    processes = start_two(start, *options)
    run("train run.toml --out one", options)
    finish(processes)
    assert_trees_close(model_of("run"), model_of("one"), 2e-6)


@pytest.mark.slow
def test_two_processes_match_one(run, start):
    options = ["--set=train.epochs=3", '--set=train.metrics=["auroc", "auc_pr"]']
    processes = start_two(start, *options)
    run("train run.toml --out one", options)
    finish(processes)
    assert_same_runs("run", "one")


@pytest.mark.slow
@pytest.mark.release
def test_a_sharded_checkpoint_resumes_on_any_number_of_devices(run, start):
    options = ["--set=train.epochs=3", "--set=train.sharding=fsdp", "--set=model.channels=[4]"]
    processes = start_two(start, *options)
    run("train run.toml --out one", options)
    finish(processes)
    assert_same_runs("run", "one")
    *_, last = saved_steps(Path("run"))
    shards = sorted(Path("run/checkpoints").glob(f"*0{last}.shard-*"))
    assert len(shards) == 2
    assert shards[0].stat().st_size > 1000  # Each has half of the weights and their momentum.
    assert shards[0].stat().st_size == pytest.approx(shards[1].stat().st_size, 0.05)

    # As if one process had been killed while it wrote.
    shards[1].unlink()
    Path("run/summary.json").write_text('{"status": "running", "format_version": 1}')
    shutil.copytree("run", "alone")
    processes = start_two(start, *options, "--set=train.devices=2")
    said = run("train run.toml --out alone --resume", options).err
    assert f"step {last}, which lacks a shard" in said
    assert f"Resuming after step {last - 1}" in said
    finish(processes)
    assert f"Resuming after step {last - 1}" in processes[0].said()
    assert_same_runs("alone", "one")
    assert_same_runs("run", "one")


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    ("mesh", "more"),
    [
        ("{data=2,fsdp=2,tensor=2}", ["data.valid_fraction=0", "train.restore_best=true"]),
        ("{tensor=2}", ["model.pretrained=base", "model.lora=2", "model.quantize=8"]),
        ("{fsdp=2,tensor=2}", ["model.pretrained=base", "model.freeze=blocks.0.mlp.*"]),
    ],
)
def test_on_a_mesh_of_two_processes_a_kill_of_either_loses_nothing(run, start, mesh, more):
    Path("text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=400)))
    run("tokenize text.txt --tokenizer byte --out tokens.bin")
    Path("run.toml").write_text(PRETRAINING)
    run("train run.toml --out scratch --set train.epochs=1")
    run("export scratch --format hub --out base")
    options = [f"--set={x}" for x in more]
    run("train run.toml --out one", options)
    options.append(f"--set=train.mesh={mesh}")
    finish(start_two(start, *options))
    Path("run").rename("whole")
    assert_trees_close(model_of("whole"), model_of("one"), 1e-5)
    for victim in (0, 1):
        processes, step = start_two(start, *options), last_saved() + 5
        wait_until(lambda step=step: last_saved() >= step, *processes)
        for process in processes[victim], processes[1 - victim]:
            process.kill()
            process.wait()
            time.sleep(0.2)
    finish(processes := start_two(start, *options))
    assert "Resuming after step" in processes[0].said()
    for name in ("model.safetensors", "metrics.jsonl", "summary.json"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.slow
def test_when_one_process_dies_the_other_says_so_and_the_run_resumes(run, start):
    options = ["--set=train.epochs=40"]
    first, second = start_two(start, *options)
    wait_until(lambda: last_saved() >= 5, first, second)
    assert "in use" in run("train run.toml --out run --resume", options, status=2).err
    second.kill()
    assert first.wait(90) == 1
    assert "If another process has died" in first.said()
    summary = json.loads(run("train run.toml --out run --resume", options).out)
    steps = [line["step"] for line in lines_of(Path("run")) if line["split"] == "steps"]
    assert steps == list(np.arange(summary["steps"]) + 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-processes 2 --out run", "Give all of"),
        ("--coordinator 127.0.0.1 --out run", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --num-processes 2 --process-id 2 --out run", "expected 0 to 1"),
        ("--coordinator 127.0.0.1:1 --num-processes 2 --process-id 0", "needs --out"),
        ("--slurm --out run", "srun"),
    ],
)
def test_bad_flags_are_explained(run, start, monkeypatch, flags, message):
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    assert message in run("train run.toml", flags, status=2).err
