"""Well-known models at full size, with random weights: what is compiled and timed for a GPU."""

import dataclasses

import jax
import numpy as np

import burnjax as bj
from benchmarks.workloads import LORA_RANK, Workload
from burnjax import models, nn, train
from burnjax.train.output import Loss

LLAMA_1B = models.LlamaConfig(
    128256,
    max_positions=131072,
    d_model=2048,
    d_ff=8192,
    n_heads=32,
    n_heads_kv=8,
    n_layers=16,
    epsilon=1e-5,
    rope_theta=500000.0,
    rope_scaling=nn.RopeScaling(kind="llama3", factor=32.0, original_max_positions=8192),
)


def _in_dtype(model: bj.Module, dtype: str) -> bj.Module:
    return model.map(lambda _, x: x.astype(dtype))


@dataclasses.dataclass(frozen=True)
class Training:
    """A step in mixed precision. Weights are float32, but LoRA's frozen ones are `precision`."""

    title: str
    config: bj.Config
    input_shape: tuple[int, ...]
    has_lora: bool = False
    precision: str = "bfloat16"

    def base(self, key: jax.Array) -> bj.Module:
        model = self.config.init(key)
        return _in_dtype(model, self.precision) if self.has_lora else model

    def adapted(self, base: bj.Module, key: jax.Array) -> bj.Module:
        if not self.has_lora:
            return base
        return nn.apply_lora(base, LORA_RANK, key=key, pattern="blocks.*")

    def init(self, key: jax.Array) -> bj.Module:
        return self.adapted(self.base(key), key)

    @property
    def is_language_model(self) -> bool:
        return getattr(self.config, "head", None) == "causal_lm"

    @property
    def loss(self) -> Loss:
        return train.language_modelling if self.is_language_model else train.classification

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        vocabulary = getattr(self.config, "vocab_size", None)
        is_padded = bool(vocabulary) and not self.is_language_model
        return Workload(self.title, self.init, self.input_shape, vocabulary, is_padded).batch()


@dataclasses.dataclass(frozen=True)
class Decoding:
    """A call of `generate`, for one row. The prompt is short, so that decoding is nearly all."""

    title: str
    config: bj.Config
    steps: int = 224
    temperature: float = 1.0
    precision: str = "bfloat16"

    def base(self, key: jax.Array) -> bj.Module:
        return _in_dtype(self.config.init(key), self.precision).valid()

    def prompt(self) -> np.ndarray:
        return np.random.default_rng(0).integers(0, self.config.vocab_size, (1, 16), np.int32)


def quantized(model: bj.Module, bits: int) -> bj.Module:
    return model if bits == 16 else nn.quantize(model, bits)


def weight_bytes(model: bj.Module) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model))


_BERT = models.BertConfig(
    30522, head="sequence_classification", d_output=10, pad_token=0, masks_pad_token=True
)
_IMAGES = (128, 3, 224, 224)
TRAINING = {
    "gpt2-small": Training("GPT-2 small", models.GptConfig(), (12, 1024)),
    "bert-base": Training("BERT base, padded", _BERT, (48, 384)),
    "vit-base": Training("ViT-B/16", models.VitConfig(d_output=10), _IMAGES),
    "resnet50": Training("ResNet-50", models.ResNetConfig(d_output=10, depth=50), _IMAGES),
    "llama-lora": Training("LoRA on Llama 3.2 1B", LLAMA_1B, (2, 2048), has_lora=True),
}
BITS = (16, 8, 4)
DECODING = Decoding("Decoding from Llama 3.2 1B", LLAMA_1B)
