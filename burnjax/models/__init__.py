"""Ready-made models, built from the layers of `burnjax.nn`.

A config's `init(key)` returns its model in training mode. Call `valid()` on that for inference.
"""

from burnjax.models.convnet import ConvNet, ConvNetConfig
from burnjax.models.decoder import Decoder, DecoderConfig
from burnjax.models.families.bert import Bert, BertConfig, BertFamily
from burnjax.models.families.gpt2 import Gpt, Gpt2Family, GptConfig
from burnjax.models.families.llama import Llama, LlamaConfig, LlamaFamily
from burnjax.models.families.mobilenet import MobileNet, MobileNetConfig
from burnjax.models.families.qwen3 import Qwen3, Qwen3Config
from burnjax.models.families.resnet import ResNet, ResNetConfig, ResNetFamily
from burnjax.models.families.t5 import T5, T5Config
from burnjax.models.families.vit import Vit, VitConfig, VitFamily
from burnjax.models.family import Family, register_family
from burnjax.models.generation import TextGenerator
from burnjax.models.hub import from_pretrained
from burnjax.models.lstm import LstmNet, LstmNetConfig
from burnjax.models.mlp import Mlp, MlpConfig
from burnjax.models.saving import save_pretrained
from burnjax.models.transformer_classifier import TransformerClassifier, TransformerClassifierConfig

__all__ = [
    "T5",
    "Bert",
    "BertConfig",
    "BertFamily",
    "ConvNet",
    "ConvNetConfig",
    "Decoder",
    "DecoderConfig",
    "Family",
    "Gpt",
    "Gpt2Family",
    "GptConfig",
    "Llama",
    "LlamaConfig",
    "LlamaFamily",
    "LstmNet",
    "LstmNetConfig",
    "Mlp",
    "MlpConfig",
    "MobileNet",
    "MobileNetConfig",
    "Qwen3",
    "Qwen3Config",
    "ResNet",
    "ResNetConfig",
    "ResNetFamily",
    "T5Config",
    "TextGenerator",
    "TransformerClassifier",
    "TransformerClassifierConfig",
    "Vit",
    "VitConfig",
    "VitFamily",
    "from_pretrained",
    "register_family",
    "save_pretrained",
]
