"""Optimizers and learning-rate schedules with Burn's defaults.

Each is a config whose `init` returns an optax object. In the formulas, `p` is a weight, `g` its
gradient, and `lr` the learning rate.
"""

from burnjax.optim.adagrad import AdaGradConfig
from burnjax.optim.adam import AdamConfig, AdamWConfig, AdanConfig
from burnjax.optim.base import WeightDecayConfig
from burnjax.optim.clipping import ClipByGlobalNorm, ClipByNorm, ClipByValue
from burnjax.optim.muon import MuonConfig
from burnjax.optim.param_groups import NORMS_AND_BIASES, groups
from burnjax.optim.rmsprop import RmsPropConfig
from burnjax.optim.schedules import (
    ComposedLrSchedulerConfig,
    ConstantLrSchedulerConfig,
    CosineAnnealingLrSchedulerConfig,
    ExponentialLrSchedulerConfig,
    LinearLrSchedulerConfig,
    NoamLrSchedulerConfig,
    StepLrSchedulerConfig,
)
from burnjax.optim.sgd import MomentumConfig, SgdConfig

__all__ = [
    "NORMS_AND_BIASES",
    "AdaGradConfig",
    "AdamConfig",
    "AdamWConfig",
    "AdanConfig",
    "ClipByGlobalNorm",
    "ClipByNorm",
    "ClipByValue",
    "ComposedLrSchedulerConfig",
    "ConstantLrSchedulerConfig",
    "CosineAnnealingLrSchedulerConfig",
    "ExponentialLrSchedulerConfig",
    "LinearLrSchedulerConfig",
    "MomentumConfig",
    "MuonConfig",
    "NoamLrSchedulerConfig",
    "RmsPropConfig",
    "SgdConfig",
    "StepLrSchedulerConfig",
    "WeightDecayConfig",
    "groups",
]
