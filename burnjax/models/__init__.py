"""Ready-made models, built from the layers of `burnjax.nn`.

A config's `init(key)` returns its model in training mode. Call `valid()` on that for inference.
"""

from burnjax.models.convnet import ConvNet, ConvNetConfig
from burnjax.models.families.bert import Bert, BertConfig
from burnjax.models.families.gpt2 import Gpt, GptConfig
from burnjax.models.families.llama import Llama, LlamaConfig
from burnjax.models.families.mobilenet import MobileNet, MobileNetConfig
from burnjax.models.families.resnet import ResNet, ResNetConfig
from burnjax.models.families.t5 import T5, T5Config
from burnjax.models.families.vit import Vit, VitConfig
from burnjax.models.family import Family, register_family
from burnjax.models.hub import from_pretrained
from burnjax.models.lstm import LstmNet, LstmNetConfig
from burnjax.models.mlp import Mlp, MlpConfig
from burnjax.models.saving import save_pretrained
from burnjax.models.transformer_classifier import TransformerClassifier, TransformerClassifierConfig

__all__ = [
    "T5",
    "Bert",
    "BertConfig",
    "ConvNet",
    "ConvNetConfig",
    "Family",
    "Gpt",
    "GptConfig",
    "Llama",
    "LlamaConfig",
    "LstmNet",
    "LstmNetConfig",
    "Mlp",
    "MlpConfig",
    "MobileNet",
    "MobileNetConfig",
    "ResNet",
    "ResNetConfig",
    "T5Config",
    "TransformerClassifier",
    "TransformerClassifierConfig",
    "Vit",
    "VitConfig",
    "from_pretrained",
    "register_family",
    "save_pretrained",
]
