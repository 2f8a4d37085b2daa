"""Every ready model's training step lowers for CUDA and TPU, without a CPU's algorithms."""

import re

import jax
import numpy as np
import optax
import pytest

from burnjax import models, train
from burnjax.run.config.schema import KINDS

IMAGES, TOKENS = np.zeros((4, 3, 64, 64), np.float32), np.zeros((4, 513), np.int32)
LABELS = np.zeros(4, np.int32)
TRANSFORMER = {"vocab_size": 2000, "max_length": 513, "n_layers": 1}
PADDED_CLASSIFIER = {
    "head": "sequence_classification",
    "d_output": 5,
    "pad_token": 0,
    "masks_pad_token": True,
}
TOWERS = {"input_shape": (3, 64, 64), "vision": {"n_layers": 1}, "text": {"n_layers": 1}}
PAIRS = {"pixel_values": IMAGES, "input_ids": TOKENS[:, :64]}
SETUPS = {
    "mlp": (models.MlpConfig((3, 64, 64), 5), (IMAGES, LABELS)),
    "convnet": (models.ConvNetConfig((3, 64, 64), 5), (IMAGES, LABELS)),
    "resnet": (models.ResNetConfig(), (IMAGES, LABELS)),
    "mobilenet": (models.MobileNetConfig(), (IMAGES, LABELS)),
    "lstm": (models.LstmNetConfig((64, 64), 5), (IMAGES[:, 0], LABELS)),
    "transformer_classifier": (
        models.TransformerClassifierConfig(**TRANSFORMER, d_output=5),
        (TOKENS, LABELS),
    ),
    "gpt": (models.GptConfig(**TRANSFORMER, d_model=64, n_heads=4), TOKENS),
    "bert": (
        models.BertConfig(2000, max_positions=513, n_layers=1, **PADDED_CLASSIFIER),
        (TOKENS, LABELS),
    ),
    "llama": (models.LlamaConfig(2000, n_layers=1, n_heads_kv=3, sliding_window=64), TOKENS),
    "mixtral": (models.MixtralConfig(2000, n_layers=1), TOKENS),
    "phi3": (models.Phi3Config(2000, n_layers=1, partial_rotary_factor=0.75), TOKENS),
    "qwen3_moe": (models.Qwen3MoeConfig(2000, n_layers=1, n_experts=32), TOKENS),
    "qwen3": (models.Qwen3Config(2000, n_layers=1), TOKENS),
    "vit": (models.VitConfig(input_shape=(3, 64, 64), d_output=5, n_layers=1), (IMAGES, LABELS)),
    "gemma3": (models.Gemma3Config(2000, n_layers=1), TOKENS),
    "qwen3_5": (models.Qwen35Config(2000, n_layers=2, full_attention_interval=2), TOKENS),
    "modernbert": (
        models.ModernBertConfig(2000, n_layers=2, head="sequence_classification", d_output=5),
        (TOKENS, LABELS),
    ),
    "dinov2": (models.Dinov2Config(d_output=5, n_layers=1), (IMAGES[..., :56, :56], LABELS)),
    "clip": (models.ClipConfig(2000, **TOWERS), PAIRS),
    "siglip": (models.SiglipConfig(2000, **TOWERS), PAIRS),
    "t5": (models.T5Config(2000, n_layers=1), {"input_ids": TOKENS, "labels": TOKENS}),
    "whisper": (
        models.WhisperConfig(2000, n_mels=64, n_frames=64, n_layers=1),
        {"input_features": IMAGES[:, 0], "labels": TOKENS[:, :64]},
    ),
}
LOSSES = {"clip": train.clip, "siglip": train.siglip, "t5": train.seq2seq, "whisper": train.seq2seq}


def traced_step(key, kind, **options):
    config, batch = SETUPS[kind]
    loss = train.language_modelling if batch is TOKENS else train.classification
    step = train.Step(LOSSES.get(kind, loss), optax.adamw(1e-3), **options)
    return jax.jit(step).trace(jax.eval_shape(lambda: step.init(config.init(key))), batch)


def lowered(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def test_no_ready_model_is_left_out():
    assert SETUPS.keys() == KINDS["model"].keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "precision"), [*((kind, "bfloat16") for kind in SETUPS), ("gpt", "float32")]
)
def test_a_ready_model_lowers_for_accelerators(key, kind, precision):
    traced = traced_step(key, kind, precision=precision)
    for platform in ("cuda", "tpu"):
        text = lowered(traced, platform)
        assert not re.search("dependent_zero|custom_call @burnjax", text)
        assert "select_and_scatter" not in text  # XLA has no deterministic one for a GPU.


def test_only_a_cpu_gets_the_zeros_that_hold_its_scheduler_back(key, in_jnp):
    traced = traced_step(key, "gpt", activation_checkpointing=True)
    assert "dependent_zero" in lowered(traced, "cpu")
    assert "dependent_zero" not in lowered(traced, "cuda")


def test_attention_multiplies_in_16_bits_and_sums_in_32(key):
    text = lowered(traced_step(key, "gpt", precision="bfloat16"), "cuda")
    batched = re.findall(r"dot_general .* batching_dims = \[0, 1\].* : (.*) loc", text)
    assert batched
    assert {tuple(re.findall(r"x(\w?f\d\d)>", x)) for x in batched} == {("bf16", "bf16", "f32")}
