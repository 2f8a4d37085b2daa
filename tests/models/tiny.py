"""A tiny model of each family, and a padded batch."""

import functools

import jax
import numpy as np

import burnjax as bj
from burnjax import models, nn
from tests.helpers import drawn, normal

_LAYERS = {"d_model": 8, "d_ff": 12, "n_heads": 2, "n_layers": 2}
SIZES = {"vocab_size": 13, **_LAYERS}
_CLASSIFIER = {"head": "sequence_classification", "d_output": 3, "labels": ("a", "b", "c")}

CONFIGS = {
    "bert": models.BertConfig(pad_token=0, **_CLASSIFIER, **SIZES),
    "roberta": models.BertConfig(model_type="roberta", head="masked_lm", pad_token=1, **SIZES),
    "xlm-roberta": models.BertConfig(model_type="xlm-roberta", pad_token=1, **_CLASSIFIER, **SIZES),
    "distilbert": models.BertConfig(
        model_type="distilbert", head="token_classification", d_output=4, **SIZES
    ),
    "vit": models.VitConfig(input_shape=(2, 8, 12), patch_size=(4, 4), d_output=3, **_LAYERS),
    "llama": models.LlamaConfig(
        n_heads_kv=1, rope_scaling=nn.RopeScaling("yarn", 2.0, original_max_positions=8), **SIZES
    ),
    "mistral": models.LlamaConfig(
        model_type="mistral", sliding_window=3, tie_embeddings=False, **SIZES
    ),
    "qwen2": models.LlamaConfig(
        model_type="qwen2",
        qkv_bias=True,
        sliding_window=3,
        full_attention_layers=(0,),
        **_CLASSIFIER,
        **SIZES,
    ),
    "qwen3": models.Qwen3Config(n_heads_kv=1, d_head=6, **SIZES),
    "t5": models.T5Config(d_head=4, n_buckets=8, max_distance=6, **SIZES),
    "flan-t5": models.T5Config(
        gated=True, activation="gelu_new", tie_embeddings=False, scale_outputs=False, **SIZES
    ),
    "gpt2": models.GptConfig(max_length=64, **SIZES),
}

TOKENS = np.random.default_rng(0).integers(2, 13, (3, 7), np.int32)
MASK_PAD = np.array([[0] * 7, [0, 0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0]], bool)


@functools.cache
def tiny(name):
    return drawn(lambda: CONFIGS[name].init(jax.random.key(0))).valid()


def inputs_for(name):
    if name == "vit":
        return (normal(3, 2, 8, 12),)
    return (TOKENS, TOKENS[:, :4]) if name.endswith("t5") else (TOKENS,)


class Bigram(bj.Module):
    table: nn.Embedding
    config: bj.Config


class BigramConfig(bj.Config):
    vocab_size: int

    def init(self, key):
        return Bigram(nn.EmbeddingConfig(self.vocab_size, self.vocab_size).init(key), self)


class BigramFamily(models.Family):
    model_type, config_class, architectures = "bigram", BigramConfig, {"Bigram": "none"}
    fields, weights = {"size": "vocab_size"}, {"table": "counts"}
