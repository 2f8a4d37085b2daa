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


def in_bfloat16(model: bj.Module) -> bj.Module:
    return model.map(lambda _, x: x.astype("bfloat16"))


def with_lora(model: bj.Module, key: jax.Array) -> bj.Module:
    return nn.apply_lora(model, LORA_RANK, key=key, pattern="blocks.*")


@dataclasses.dataclass(frozen=True)
class Training:
    """A step in bfloat16. Weights are float32, but for those that LoRA freezes."""

    title: str
    config: bj.Config
    input_shape: tuple[int, ...]
    has_lora: bool = False

    def init(self, key: jax.Array) -> bj.Module:
        model = self.config.init(key)
        return with_lora(in_bfloat16(model), key) if self.has_lora else model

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


_BERT = models.BertConfig(
    30522, head="sequence_classification", d_output=10, pad_token=0, masks_pad_token=True
)
TRAINING = {
    "gpt2-small": Training("GPT-2 small", models.GptConfig(), (12, 1024)),
    "bert-base": Training("BERT base, padded", _BERT, (48, 384)),
    "llama-lora": Training("LoRA on Llama 3.2 1B", LLAMA_1B, (2, 2048), has_lora=True),
}
