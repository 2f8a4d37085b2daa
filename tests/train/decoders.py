"""A tiny model of each decoder family, with sizes that a 2x2x2 mesh divides."""

import jax
import numpy as np

from burnjax import models, nn

SIZES = {"d_model": 16, "d_ff": 24, "n_heads": 4, "n_heads_kv": 2, "n_layers": 2}
EXPERTS = {"n_experts": 4, "experts_per_token": 2}
CONFIGS = {
    "gpt": models.GptConfig(vocab_size=40, max_length=12, d_model=16, n_heads=4, n_layers=2),
    "llama": models.LlamaConfig(40, **SIZES, tie_embeddings=False),
    "mistral": models.LlamaConfig(40, **SIZES, model_type="mistral", sliding_window=4),
    "qwen2": models.LlamaConfig(40, **SIZES, model_type="qwen2", qkv_bias=True),
    "qwen3": models.Qwen3Config(40, **SIZES),
    "phi3": models.Phi3Config(40, **SIZES, dropout=0.1),
    "gemma3": models.Gemma3Config(40, **SIZES, full_attention_interval=2, sliding_window=4),
    "qwen3_5": models.Qwen35Config(40, **SIZES, full_attention_interval=2, d_head=8),
    "mixtral": models.MixtralConfig(40, **SIZES, **EXPERTS),
    "qwen3_moe": models.Qwen3MoeConfig(40, **SIZES, **EXPERTS, d_expert=12),
}


def decoder(name, lora=False):
    def init(key):
        model = CONFIGS[name].init(key)
        pattern = "encoder.*" if name == "gpt" else "blocks.*"
        return nn.apply_lora(model, 2, key=key, pattern=pattern) if lora else model

    return jax.jit(init)(jax.random.key(0))


def batches(packed=False, rows=8):
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 40, (3, rows, 12), np.int32)
    segments = np.sort(rng.integers(0, 3, tokens.shape, np.int32))
    if not packed:
        return list(tokens)
    return [{"input_ids": x, "segment_ids": y} for x, y in zip(tokens, segments, strict=True)]
