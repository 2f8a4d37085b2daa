"""Formatting metrics, speeds and times."""

import datetime
from collections.abc import Mapping

from burnjax.train.callbacks import Progress


def number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1000 else f"{value:.3g}"


def named(metrics: Mapping[str, float]) -> list[str]:
    return [f"{name} {number(value)}" for name, value in metrics.items()]


def epoch_of(progress: Progress, epoch: int) -> str:
    return f"epoch {epoch}" if progress.max_steps else f"epoch {epoch}/{progress.epochs}"


def step_of(progress: Progress, step: int, style: str = "") -> str:
    return f"step {step:{style}}" + (f"/{progress.max_steps:{style}}" if progress.max_steps else "")


def speed_and_memory(progress: Progress) -> list[str]:
    memory, rate = f"{progress.memory_bytes / 1e6:,.0f} MB", progress.rows_per_second
    return [memory] if rate is None else [f"{rate:,.{0 if rate >= 100 else 1}f} rows/s", memory]


def time_left(progress: Progress) -> list[str]:
    seconds = progress.seconds_left
    return [f"{datetime.timedelta(seconds=round(seconds))} left"] if seconds else []
