"""Ready-made models, built from the layers of `burnjax.nn`.

A config's `init(key)` returns its model in training mode. Call `valid()` on that for inference.
"""

from burnjax.models.convnet import ConvNet, ConvNetConfig
from burnjax.models.families.gpt2 import Gpt, GptConfig
from burnjax.models.families.mobilenet import MobileNet, MobileNetConfig
from burnjax.models.families.resnet import ResNet, ResNetConfig
from burnjax.models.hub import from_pretrained
from burnjax.models.lstm import LstmNet, LstmNetConfig
from burnjax.models.mlp import Mlp, MlpConfig
from burnjax.models.transformer_classifier import TransformerClassifier, TransformerClassifierConfig

__all__ = [
    "ConvNet",
    "ConvNetConfig",
    "Gpt",
    "GptConfig",
    "LstmNet",
    "LstmNetConfig",
    "Mlp",
    "MlpConfig",
    "MobileNet",
    "MobileNetConfig",
    "ResNet",
    "ResNetConfig",
    "TransformerClassifier",
    "TransformerClassifierConfig",
    "from_pretrained",
]
