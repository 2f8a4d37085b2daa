"""What the other packages may use of `optim`, besides its public names."""

from burnjax.optim.base import OptimizerConfig, Transformation, clip
from burnjax.optim.muon import without_layouts
from burnjax.optim.norm import global_norm
from burnjax.optim.schedules import Gamma
