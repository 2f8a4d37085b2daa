"""The models and batches that are timed. The peers copy these models, weights included."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

import burnjax as bj
from burnjax import models, nn, ops

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-4
LORA_RANK = 8


class MnistBlock(bj.Module):
    conv: nn.Conv2d
    norm: nn.BatchNorm

    def forward(self, x: jax.Array) -> jax.Array:
        return ops.gelu(self.norm(self.conv(x)))


class MnistNetwork(bj.Module):
    """Burn's: three unpadded 3x3 convolutions with BatchNorm and GELU, and two dense layers."""

    blocks: list[MnistBlock]
    dropout: nn.Dropout
    fc1: nn.Linear
    fc2: nn.Linear

    def forward(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return self.fc2(ops.gelu(self.fc1(self.dropout(ops.flatten(x, 1)))))


def mnist_network(key: jax.Array, dropout: float = 0.5) -> MnistNetwork:
    keys = iter(jax.random.split(key, 5))
    blocks = [
        MnistBlock(nn.Conv2dConfig(pair, 3).init(next(keys)), nn.BatchNormConfig(pair[1]).init())
        for pair in [(1, 8), (8, 16), (16, 24)]
    ]
    return MnistNetwork(
        blocks,
        nn.DropoutConfig(dropout).init(),
        nn.LinearConfig(24 * 22 * 22, 32, bias=False).init(next(keys)),
        nn.LinearConfig(32, 10, bias=False).init(next(keys)),
    )


class Vit(bj.Module):
    """A pre-norm encoder over patches, with mean pooling."""

    patches: nn.Conv2d
    position: bj.Param
    encoder: nn.TransformerEncoder
    norm: nn.LayerNorm
    head: nn.Linear

    def forward(self, images: jax.Array) -> jax.Array:
        x = ops.swap_dims(ops.flatten(self.patches(images), 2), 1, 2)
        return self.head(self.norm(self.encoder(x + self.position.value[None])).mean(1))


def vit(key: jax.Array, side: int = 224, patch: int = 16, width: int = 192) -> Vit:
    keys = jax.random.split(key, 4)
    return Vit(
        nn.Conv2dConfig((3, width), patch, stride=patch).init(keys[0]),
        bj.Param(0.02 * jax.random.normal(keys[1], ((side // patch) ** 2, width))),
        nn.TransformerEncoderConfig(width, 4 * width, 3, 4, dropout=0, norm_first=True).init(
            keys[2]
        ),
        nn.LayerNormConfig(width).init(),
        nn.LinearConfig(width, 10).init(keys[3]),
    )


class Bert(bj.Module):
    """A post-norm encoder with dropout, whose head reads the first token. Token 0 is padding."""

    token: nn.Embedding
    position: bj.Param
    norm: nn.LayerNorm
    dropout: nn.Dropout
    encoder: nn.TransformerEncoder
    head: nn.Linear

    def forward(self, tokens: jax.Array) -> jax.Array:
        x = self.dropout(self.norm(self.token(tokens) + self.position.value[None]))
        return self.head(self.encoder(x, mask_pad=tokens == 0)[:, 0])


def bert(
    key: jax.Array,
    dropout: float = 0.1,
    steps: int = 128,
    vocabulary: int = 30522,
    width: int = 256,
) -> Bert:
    keys = jax.random.split(key, 4)
    return Bert(
        nn.EmbeddingConfig(vocabulary, width).init(keys[0]),
        bj.Param(0.02 * jax.random.normal(keys[1], (steps, width))),
        nn.LayerNormConfig(width).init(),
        nn.DropoutConfig(dropout).init(),
        nn.TransformerEncoderConfig(width, 4 * width, 4, 4, dropout=dropout).init(keys[2]),
        nn.LinearConfig(width, 10).init(keys[3]),
    )


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    init: Callable[[jax.Array], bj.Module]
    input_shape: tuple[int, ...]
    vocabulary: int | None = None  # Set if the inputs are tokens.
    is_padded: bool = False  # Tokens that are not padded predict tokens. All else has ten classes.
    # Each framework draws its own dropout masks, so losses are compared on a model without.
    init_without_dropout: Callable[[jax.Array], bj.Module] | None = None
    precision: str = "float32"

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        if self.vocabulary and not self.is_padded:
            return tuple(rng.integers(0, self.vocabulary, (2, *self.input_shape), np.int32))
        labels = rng.integers(0, 10, self.input_shape[0], np.int32)
        if self.is_padded:
            batch, steps = self.input_shape
            is_real = np.arange(steps) < np.linspace(steps / 2, steps, batch)[:, None]
            return rng.integers(1, self.vocabulary, self.input_shape, np.int32) * is_real, labels
        return rng.standard_normal(self.input_shape, np.float32), labels


def gpt(batch: int, tokens: int, vocabulary: int, width: int = 256) -> Workload:
    config = models.GptConfig(
        vocab_size=vocabulary, max_length=tokens, d_model=width, n_heads=4, n_layers=4, dropout=0
    )
    return Workload(f"GPT, {tokens:,} tokens", config.init, (batch, tokens), vocabulary)


def images(title: str, config: type[bj.Config], batch: int, side: int, **options) -> Workload:
    shape = (3, side, side)
    return Workload(title, config(input_shape=shape, d_output=10, **options).init, (batch, *shape))


def lstm(batch: int, steps: int, width: int, title: str = "LSTM") -> Workload:
    config = models.LstmNetConfig((steps, width), 10, d_hidden=width, n_layers=2, dropout=0)
    return Workload(title, config.init, (batch, steps, width))


WORKLOADS = {
    "mnist": Workload(
        "MNIST network",
        mnist_network,
        (64, 1, 28, 28),
        init_without_dropout=functools.partial(mnist_network, dropout=0.0),
    ),
    "resnet": images("ResNet-18", models.ResNetConfig, 32, 32),
    "mobilenet": images("MobileNet v2", models.MobileNetConfig, 16, 96, dropout=0),
    "gpt": gpt(4, 512, 16384),
    "gpt-long": gpt(1, 4096, 50257),
    "lstm": lstm(32, 128, 256),
    "vit": Workload("ViT", vit, (16, 3, 224, 224)),
    "bert": Workload(
        "BERT, padded", bert, (16, 128), 30522, True, functools.partial(bert, dropout=0.0)
    ),
}

# No size here is round, to show that the algorithms were not fitted to the ones above.
ODD_WORKLOADS = {
    "resnet-odd": images("ResNet-18, odd", models.ResNetConfig, 29, 37, width=44),
    "mobilenet-odd": images(
        "MobileNet v2, odd", models.MobileNetConfig, 13, 107, dropout=0, width_multiplier=0.75
    ),
    "gpt-odd": gpt(3, 601, 15013, width=200),
    "lstm-odd": lstm(29, 101, 200, "LSTM, odd"),
}


def gpt2(batch: int, tokens: int, dropout: float = 0.1, **sizes: int) -> Workload:
    config = models.GptConfig(max_length=tokens, dropout=dropout, **sizes)
    plain = config.replace(dropout=0).init if dropout else None
    title = "GPT-2 small" if dropout else "GPT-2, no dropout"
    shape = batch, tokens
    return Workload(title, config.init, shape, config.vocab_size, False, plain, "bfloat16")


def in_bfloat16(workload: Workload) -> Workload:
    return dataclasses.replace(workload, precision="bfloat16")


GPU_WORKLOADS = {
    "gpt2": gpt2(8, 1024),
    "gpt2-no-dropout": gpt2(8, 1024, dropout=0),
    "resnet50": in_bfloat16(images("ResNet-50", models.ResNetConfig, 128, 224, depth=50)),
    "mobilenet-224": in_bfloat16(
        images("MobileNet v2, 224", models.MobileNetConfig, 128, 224, dropout=0)
    ),
}


POST_TRAINING_RANK, GROUP_SIZE, NEW_TOKENS, KL_WEIGHT = 16, 8, 64, 0.04


def brevity(prompts, completions, **_):
    """A reward for GRPO, which gets texts from burnjax and messages from TRL."""
    return [-len(str(completion)) / 100 for completion in completions]
