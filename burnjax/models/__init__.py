"""Ready-made models, built from the layers of `burnjax.nn`.

A config's `init(key)` returns its model in training mode. Call `valid()` on that for inference.
"""

from burnjax._utils.exports import list_exports as _list_exports
from burnjax.models.convnet import ConvNet as ConvNet, ConvNetConfig as ConvNetConfig
from burnjax.models.decoder import Decoder as Decoder, DecoderConfig as DecoderConfig
from burnjax.models.families.bert import (
    Bert as Bert,
    BertConfig as BertConfig,
    BertFamily as BertFamily,
)
from burnjax.models.families.clip import Clip as Clip, ClipConfig as ClipConfig
from burnjax.models.families.dinov2 import Dinov2 as Dinov2, Dinov2Config as Dinov2Config
from burnjax.models.families.gemma3 import Gemma3 as Gemma3, Gemma3Config as Gemma3Config
from burnjax.models.families.gpt2 import (
    Gpt as Gpt,
    Gpt2Family as Gpt2Family,
    GptConfig as GptConfig,
)
from burnjax.models.families.llama import (
    Llama as Llama,
    LlamaConfig as LlamaConfig,
    LlamaFamily as LlamaFamily,
)
from burnjax.models.families.mixtral import Mixtral as Mixtral, MixtralConfig as MixtralConfig
from burnjax.models.families.mobilenet import (
    MobileNet as MobileNet,
    MobileNetConfig as MobileNetConfig,
)
from burnjax.models.families.modernbert import (
    ModernBert as ModernBert,
    ModernBertConfig as ModernBertConfig,
)
from burnjax.models.families.phi3 import Phi3 as Phi3, Phi3Config as Phi3Config
from burnjax.models.families.qwen3 import Qwen3 as Qwen3, Qwen3Config as Qwen3Config
from burnjax.models.families.qwen3_5 import Qwen35 as Qwen35, Qwen35Config as Qwen35Config
from burnjax.models.families.qwen3_moe import Qwen3Moe as Qwen3Moe, Qwen3MoeConfig as Qwen3MoeConfig
from burnjax.models.families.resnet import (
    ResNet as ResNet,
    ResNetConfig as ResNetConfig,
    ResNetFamily as ResNetFamily,
)
from burnjax.models.families.siglip import Siglip as Siglip, SiglipConfig as SiglipConfig
from burnjax.models.families.t5 import T5 as T5, T5Config as T5Config
from burnjax.models.families.vit import Vit as Vit, VitConfig as VitConfig, VitFamily as VitFamily
from burnjax.models.families.whisper import Whisper as Whisper, WhisperConfig as WhisperConfig
from burnjax.models.family import Family as Family, register_family as register_family
from burnjax.models.generation import TextGenerator as TextGenerator
from burnjax.models.generation_config import GenerationConfig as GenerationConfig
from burnjax.models.gguf.writing import save_gguf as save_gguf
from burnjax.models.hub import from_pretrained as from_pretrained
from burnjax.models.lstm import LstmNet as LstmNet, LstmNetConfig as LstmNetConfig
from burnjax.models.mlp import Mlp as Mlp, MlpConfig as MlpConfig
from burnjax.models.pooling import PoolingConfig as PoolingConfig
from burnjax.models.saving import save_pretrained as save_pretrained
from burnjax.models.spec_augment import SpecAugmentConfig as SpecAugmentConfig
from burnjax.models.transcription import Transcript as Transcript, transcribe as transcribe
from burnjax.models.transformer_classifier import (
    TransformerClassifier as TransformerClassifier,
    TransformerClassifierConfig as TransformerClassifierConfig,
)
from burnjax.models.whisper_generation import WhisperGenerationConfig as WhisperGenerationConfig

_list_exports(globals())
