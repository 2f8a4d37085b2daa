"""Optimizers and learning-rate schedules with Burn's defaults.

Each is a config whose `init` returns an optax object. In the formulas, `p` is a weight, `g` its
gradient, and `lr` the learning rate.
"""

from burnjax._utils.exports import list_exports as _list_exports
from burnjax.optim.adagrad import AdaGradConfig as AdaGradConfig
from burnjax.optim.adam import (
    AdamConfig as AdamConfig,
    AdamWConfig as AdamWConfig,
    AdanConfig as AdanConfig,
)
from burnjax.optim.base import WeightDecayConfig as WeightDecayConfig
from burnjax.optim.clipping import (
    ClipByGlobalNorm as ClipByGlobalNorm,
    ClipByNorm as ClipByNorm,
    ClipByValue as ClipByValue,
)
from burnjax.optim.muon import MuonConfig as MuonConfig
from burnjax.optim.param_groups import NORMS_AND_BIASES as NORMS_AND_BIASES, groups as groups
from burnjax.optim.rmsprop import RmsPropConfig as RmsPropConfig
from burnjax.optim.schedules import (
    ComposedLrSchedulerConfig as ComposedLrSchedulerConfig,
    ConstantLrSchedulerConfig as ConstantLrSchedulerConfig,
    CosineAnnealingLrSchedulerConfig as CosineAnnealingLrSchedulerConfig,
    ExponentialLrSchedulerConfig as ExponentialLrSchedulerConfig,
    LinearLrSchedulerConfig as LinearLrSchedulerConfig,
    NoamLrSchedulerConfig as NoamLrSchedulerConfig,
    StepLrSchedulerConfig as StepLrSchedulerConfig,
)
from burnjax.optim.sgd import MomentumConfig as MomentumConfig, SgdConfig as SgdConfig

_list_exports(globals())
