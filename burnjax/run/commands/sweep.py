"""`burnjax sweep`: a run for each of many variants of a config."""

import copy
import hashlib
import itertools
import json
import math
import subprocess
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import tomli_w
from pydantic import Field, PositiveInt, model_validator

from burnjax._utils.files import write_atomically
from burnjax._utils.logging import logger
from burnjax.core import Config, InputError
from burnjax.run import run_dir
from burnjax.run.config.loader import anchor_paths, flattened, read_tables, set_key
from burnjax.run.config.run_config import RunConfig
from burnjax.run.config.types import Toml
from burnjax.train import Interrupted
from burnjax.train._internal import locked, noting_signals

MAX_RUNS = 10_000
_CONFIGS = "configs"


class Range(Config):
    """Two integers give integers."""

    min: int | float = Field(kw_only=True, description="The lowest value.")
    max: int | float = Field(kw_only=True, description="The highest value.")
    log: bool = Field(default=False, description="Draw uniformly on a log scale.")

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.min > self.max or (self.log and self.min <= 0):
            raise ValueError("expected min <= max, and for log a min above 0.")
        return self

    def draw(self, share: float) -> int | float:
        is_whole = isinstance(self.min, int) and isinstance(self.max, int)
        low, high = self.min, self.max + is_whole
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        value = math.floor(value) if is_whole else float(f"{value:.3g}")
        return min(max(value, self.min), self.max)


class Sweep(Config):
    """Only `burnjax sweep` reads this table."""

    vary: dict[str, Any] = Field(
        default={},
        description="For each dotted key, a list of values, or for a random search a range such "
        "as `{ min = 1e-4, max = 0.1, log = true }`.",
    )
    trials: Annotated[int, Field(ge=1, le=MAX_RUNS)] | None = Field(
        default=None,
        description="Draw this many variants at random. By default, try the whole grid.",
    )
    seeds: PositiveInt = Field(
        default=1, description="Runs of each variant, counting up from `seed`."
    )

    def variants(self, seed: int) -> list[Toml]:
        spaces = {key: self._space(key, x) for key, x in flattened(self.vary, _is_range).items()}
        count = self.trials or math.prod(map(len, spaces.values()))
        if count * self.seeds > MAX_RUNS:
            raise InputError(
                f"The sweep has {count * self.seeds:,} runs, but the limit is {MAX_RUNS:,}. "
                "Set sweep.trials, or vary less."
            )
        if self.trials is None:
            grid = itertools.product(*spaces.values())
            return [dict(zip(spaces, values, strict=True)) for values in grid]

        def draw(trial: int, key: str) -> Any:
            # Each key has its own stream, so more trials or keys leave the earlier draws alone.
            share = np.random.default_rng([seed, trial, zlib.crc32(key.encode())]).random()
            space = spaces[key]
            return space.draw(share) if isinstance(space, Range) else space[int(share * len(space))]

        return [{key: draw(trial, key) for key in spaces} for trial in range(count)]

    def _space(self, key: str, given: Any) -> Any:
        if _is_range(given):
            if self.trials is None:
                raise InputError(f"sweep.vary gives {key} a range, which needs sweep.trials.")
            return Range.from_dict(given)
        if not isinstance(given, list | tuple) or not given:
            raise InputError(
                f"sweep.vary gives {key} {given!r:.60}, but expected a list of values."
            )
        return given


def _is_range(table: Any) -> bool:
    return isinstance(table, dict) and bool(table.keys() & {"min", "max"})


def sweep(
    path: Path, overrides: Sequence[str], out: Path | None, resume: bool
) -> tuple[list[Path], int]:
    """Run each trial that has not finished. Return their folders, and how many failed."""
    trials = _plan(path, overrides)
    if out is None and resume:
        raise InputError("--resume needs --out, to say which sweep to go on with.")
    if out is not None and not resume and any(out.glob(f"{_CONFIGS}/trial-*.toml")):
        raise InputError(f"{out} already holds a sweep. Add --resume, or choose another --out.")
    out, failures = run_dir.create(out, f"{path.stem}-sweep"), 0
    with locked(out):
        (out / _CONFIGS).mkdir(exist_ok=True)
        run_dir.refuse_links((out / _CONFIGS).iterdir())
        for number, (name, (variant, tables)) in enumerate(trials.items(), start=1):
            if run_dir.read_summary(out / name).get("status") == "finished":
                continue
            logger.info(f"Trial {number} of {len(trials)}: {json.dumps(variant)}")
            write_atomically(config := out / _CONFIGS / f"{name}.toml", tomli_w.dumps(tables))
            if status := run_trial(config, out / name):
                logger.error(f"Trial {number} failed with the status {status}.")
                failures += 1
    return [out / name for name in trials if run_dir.holds_run(out / name)], failures


def _plan(path: Path, overrides: Sequence[str]) -> dict[str, tuple[Toml, Toml]]:
    """Name each trial by a hash of its config, so that a sweep can grow between resumes."""
    base = read_tables(path, overrides)
    base.setdefault("python_path", [str(path.parent.resolve())])
    table, seed = base.pop("sweep", {}), base.get("seed", 0)
    plan = Sweep.from_dict(table)
    if not isinstance(seed, int) or seed < 0:
        raise InputError(f"seed is {seed!r}, but expected an integer of at least 0.")
    if not plan.vary and plan.seeds == 1:
        raise InputError("There is nothing to sweep. Give --vary KEY=A,B or --seeds N.")
    trials, problems = {}, []
    variants = plan.variants(seed)
    for variant, offset in itertools.product(variants, range(plan.seeds)):
        tables, variant = copy.deepcopy(base), {"seed": seed + offset, **variant}
        for key, value in variant.items():
            set_key(tables, key, value)
        anchor_paths(tables, path.parent)
        try:
            RunConfig.from_tables(tables, f"{path} with {json.dumps(variant, default=str)}")
        except InputError as error:
            problems.append(error)
        facts = json.dumps({**tables, "python_path": None}, sort_keys=True, default=str)
        trials[f"trial-{hashlib.sha256(facts.encode()).hexdigest()[:8]}"] = variant, tables
    if len(problems) == len(variants) * plan.seeds:
        raise problems[0]
    return trials


def run_trial(config: Path, out: Path) -> int:
    """In a process of its own, so that not even a crash or a lack of memory ends the sweep."""
    command = [
        sys.executable,
        "-m",
        "burnjax",
        "train",
        "--resume",
        f"--out={out}",
        "--",
        str(config),
    ]
    # In its own session it gets a Ctrl-C only once, from here.
    options: Any = {"stdout": subprocess.DEVNULL, "start_new_session": True}
    with noting_signals() as received, subprocess.Popen(command, **options) as trial:
        try:
            while not received.signal:
                try:
                    return trial.wait(0.1)
                except subprocess.TimeoutExpired:
                    continue
            trial.terminate()
            trial.wait()
        finally:
            trial.kill()
    raise Interrupted("The sweep has stopped.", received.signal)
