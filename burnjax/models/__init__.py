"""Ready models."""

from burnjax.models.convnet import ConvNet, ConvNetConfig
from burnjax.models.gpt import Gpt, GptConfig
from burnjax.models.lstm import LstmNet, LstmNetConfig
from burnjax.models.mlp import Mlp, MlpConfig
from burnjax.models.mobilenet import MobileNet, MobileNetConfig
from burnjax.models.pretrained import from_pretrained
from burnjax.models.resnet import ResNet, ResNetConfig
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
