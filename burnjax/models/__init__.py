"""Ready models."""

from burnjax.models.convnet import ConvNet, ConvNetConfig
from burnjax.models.mlp import Mlp, MlpConfig

__all__ = ["ConvNet", "ConvNetConfig", "Mlp", "MlpConfig"]
