"""`burnjax compare`: what differs between runs, and what came of it."""

import dataclasses
import io
import json
import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnjax._utils.files import write_atomically
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data._internal import write_csv
from burnjax.run import plots, run_dir
from burnjax.run.config.loader import flattened, read_tables
from burnjax.run.config.types import Toml
from burnjax.train._internal import HistoryEntry, read_history, scalar_metrics

# A seed's split can change these, which must not part the seeds of one config.
_FOLLOW_FROM_DATA = ("model.input_shape", "model.vocab_size", "model.pad_token")
_NOT_RESULTS = ("gradient_norm", "learning_rate")


@dataclasses.dataclass(frozen=True)
class _Run:
    path: Path
    settings: Toml  # By dotted key, without the seed.
    summary: Toml
    history: list[HistoryEntry]

    @property
    def results(self) -> dict[str, float]:
        splits: list[str] = [split for split in ("valid", "test") if split in self.summary]
        return {
            f"{split} {name}": value
            for split in splits or ["train"]
            for name, value in scalar_metrics(self.summary.get(split, {})).items()
            if name not in _NOT_RESULTS
        }


def compare(paths: Sequence[Path], format: str = "table", plot: Path | None = None) -> str:
    """Return a row for each config, over its seeds, with the lowest validation loss first."""
    runs = [_read(path) for path in _find_runs(paths)]
    keys = _differing(runs)
    groups: dict[str, list[_Run]] = {}
    for run in runs:
        label = ", ".join(f"{key}={_show(run.settings.get(key))}" for key in keys)
        groups.setdefault(label or "all", []).append(run)
    rows = {label: _summarize(group, keys) for label, group in groups.items()}
    labels = sorted(rows, key=lambda label: _rank(rows[label]))
    if plot is None:
        plot = Path(os.path.commonpath([run.path.resolve().parent for run in runs]), "compare.png")
        run_dir.refuse_links([plot])
    _draw({label: groups[label] for label in labels}, plot)
    return {"table": _as_table, "csv": _as_csv, "json": _as_json}[format]([rows[x] for x in labels])


def _find_runs(paths: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in paths:
        inside = [path] if run_dir.holds_run(path) else sorted(path.glob("*"))
        if not (runs := [each for each in inside if run_dir.holds_run(each)]):
            raise InputError(f"{path} is neither a run's folder nor a folder of runs.")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


def _read(path: Path) -> _Run:
    settings = flattened(read_tables(path / run_dir.CONFIG))
    settings.pop("seed", None)
    if (path / run_dir.PROVENANCE).exists():
        settings["data"] = run_dir.read_provenance(path)["data"][:15]
    return _Run(path, settings, run_dir.read_summary(path), read_history(path))


def _differing(runs: Sequence[_Run]) -> list[str]:
    """Leave out what only follows from another difference, as the options of a kind do."""

    def values(key: str, among: Sequence[_Run]) -> set[str]:
        return {_show(run.settings.get(key)) for run in among}

    def differs(key: str) -> bool:
        if key.endswith(".kind"):
            return len(values(key, runs)) > 1
        cause = "data.path" if key == "data" else f"{key.partition('.')[0]}.kind"
        alike = (
            [r for r in runs if _show(r.settings.get(cause)) == v] for v in values(cause, runs)
        )
        return any(len(values(key, among)) > 1 for among in alike)

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if key not in _FOLLOW_FROM_DATA and differs(key)]


def _summarize(group: Sequence[_Run], keys: Sequence[str]) -> Toml:
    finished = [run for run in group if run.summary["status"] == "finished"]
    results = {}
    for name in dict.fromkeys(name for run in finished for name in run.results):
        values = [run.results[name] for run in finished if name in run.results]
        spread = statistics.stdev(values) if len(values) > 1 else None
        results[name] = {"mean": statistics.fmean(values), "std": spread}
    return {
        "config": {key: group[0].settings.get(key) for key in keys},
        "finished": len(finished),
        "runs": {str(run.path): run.summary["status"] for run in group},
        "results": results,
    }


def _rank(row: Toml) -> float:
    losses = [each["mean"] for name, each in row["results"].items() if name.endswith(" loss")]
    return float(losses[0]) if losses else math.inf


def _draw(groups: dict[str, list[_Run]], path: Path) -> None:
    entries = [entry for group in groups.values() for run in group for entry in run.history]
    split = "valid" if any(entry["split"] == "valid" for entry in entries) else "train"

    def curve(run: _Run) -> list[HistoryEntry]:
        own = (entry for entry in run.history if entry["split"] == split)
        return [
            {"step": e["step"]} | {f"{split} {k}": v for k, v in scalar_metrics(e).items()}
            for e in own
        ]

    lines = {label: [curve(run) for run in group] for label, group in groups.items()}
    curves = [each for group in lines.values() for each in group]
    if names := [
        *dict.fromkeys(name for each in curves for e in each for name in scalar_metrics(e))
    ]:
        write_atomically(path, plots.draw_curves(lines, names))
        logger.info(f"The curves are in {path}")


def _show(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isprintable()
    return value if is_plain else "-" if value is None else json.dumps(value)


def _result_names(rows: Sequence[Toml]) -> list[str]:
    return [*dict.fromkeys(name for row in rows for name in row["results"])]


def _as_table(rows: Sequence[Toml]) -> str:
    def result(score: Toml | None) -> str:
        if score is None:
            return "-"
        return f"{score['mean']:#.4g}" + ("" if score["std"] is None else f" ± {score['std']:.2g}")

    names = _result_names(rows)
    lines = [[*rows[0]["config"], "finished", *names, "run"]]
    for row in rows:
        first, *others = (Path(run).name for run in row["runs"])
        lines.append(
            [
                *map(_show, row["config"].values()),
                f"{row['finished']} of {len(row['runs'])}",
                *(result(row["results"].get(name)) for name in names),
                _show(first) + ", ..." * bool(others),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _as_csv(rows: Sequence[Toml]) -> str:
    columns = [(name, part) for name in _result_names(rows) for part in ("mean", "std")]
    header = [*rows[0]["config"], "finished", "runs", *map(" ".join, columns)]
    lines = [
        [
            *("" if value is None else _show(value) for value in row["config"].values()),
            row["finished"],
            len(row["runs"]),
            *(row["results"].get(name, {}).get(part) for name, part in columns),
        ]
        for row in rows
    ]
    write_csv([header, *lines], text := io.StringIO())
    return text.getvalue().removesuffix("\n")


def _as_json(rows: Sequence[Toml]) -> str:
    return json.dumps(rows, indent=2)
