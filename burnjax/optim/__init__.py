"""Optimizers and schedules with Burn's defaults, as configs whose `init` returns optax objects."""

from burnjax.optim.adam import AdamWConfig
from burnjax.optim.schedules import CosineAnnealingLrSchedulerConfig

__all__ = ["AdamWConfig", "CosineAnnealingLrSchedulerConfig"]
