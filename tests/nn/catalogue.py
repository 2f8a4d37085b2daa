"""A config and inputs for each layer and loss."""

import inspect

import numpy as np

from burnjax import nn
from tests.helpers import normal

VECTORS, SEQUENCES = [normal(3, 4)], [normal(2, 3, 4)]
SIGNALS, IMAGES, VOLUMES = [normal(2, 2, 5)], [normal(2, 2, 4, 5)], [normal(2, 2, 3, 3, 3)]
PAIRS = [normal(3, 4), normal(3, 4, seed=1)]
SIGNS = np.array([1, -1, 1])
QK_NORM = nn.AttentionConfig(4, 1, softcap=2.0, qk_norm=nn.RmsNormConfig(4))
SHARES = np.abs(np.tanh(normal(3, 4)))

WITH_DEFAULTS = """Relu Gelu GeluApproximate Selu Silu Mish Sigmoid Tanh HardSwish Softsign
LeakyRelu Elu Celu Softplus HardSigmoid ThresholdedRelu HardShrink SoftShrink Shrink PRelu
Tanhshrink RRelu"""

CATALOGUE = [
    *[(getattr(nn, f"{name}Config")(), VECTORS) for name in WITH_DEFAULTS.split()],
    (nn.ThresholdConfig(0.25, -1), VECTORS),
    (nn.GluConfig(1), VECTORS),
    (nn.SwiGluConfig(4, 2), VECTORS),
    (nn.LinearConfig(4, 2, layout="col", initializer=nn.Orthogonal(1.0)), VECTORS),
    (nn.EmbeddingConfig(5, 2), [np.array([[0, 4, 4]])]),
    (nn.Conv1dConfig(2, 4, 2, padding=(0, 1)), SIGNALS),
    (nn.Conv2dConfig((2, 4), (3, 1), padding=(1, (0, 2)), groups=2), IMAGES),
    (nn.Conv3dConfig((2, 1), 2, padding="same"), VOLUMES),
    (nn.ConvTranspose1dConfig((2, 3), 2, stride=2, padding_out=1), SIGNALS),
    (nn.ConvTranspose2dConfig((2, 3), 3, padding=1), IMAGES),
    (nn.ConvTranspose3dConfig((2, 1), (1, 2, 2)), VOLUMES),
    (nn.DeformConv2dConfig((2, 3), (1, 2)), [*IMAGES, normal(2, 4, 4, 4) / 2]),
    (nn.MaxPool1dConfig(2), SIGNALS),
    (nn.MaxPool2dConfig(2, strides=1, padding="same"), IMAGES),
    (nn.AvgPool1dConfig(2), SIGNALS),
    (nn.AvgPool2dConfig(2, count_include_pad=False), IMAGES),
    (nn.MaxPool3dConfig(2, strides=1, padding="same"), VOLUMES),
    (nn.AvgPool3dConfig(2, ceil_mode=True), VOLUMES),
    (nn.LpPool1dConfig(2, p=3), SIGNALS),
    (nn.LpPool2dConfig(2, ceil_mode=True), IMAGES),
    (nn.AdaptiveAvgPool1dConfig(2), SIGNALS),
    (nn.AdaptiveAvgPool2dConfig(1), IMAGES),
    (nn.AdaptiveAvgPool3dConfig((1, 3, 1)), VOLUMES),
    (nn.Interpolate1dConfig(output_size=7, mode="linear"), SIGNALS),
    (nn.Interpolate2dConfig(scale_factor=2), IMAGES),
    (nn.Unfold4dConfig(2), IMAGES),
    (nn.Fold4dConfig((1, 6), (1, 2)), SIGNALS),
    (nn.PixelShuffleConfig(2), [normal(2, 4, 1, 3)]),
    (nn.PixelUnshuffleConfig(2), [normal(2, 1, 2, 4)]),
    (nn.PairwiseDistanceConfig(), PAIRS),
    (nn.DropoutConfig(0.5), VECTORS),
    (nn.GaussianNoiseConfig(0.5), VECTORS),
    (nn.BatchNormConfig(2, momentum=0.5), IMAGES),
    (nn.LayerNormConfig(4), VECTORS),
    (nn.RmsNormConfig(4), VECTORS),
    (nn.GroupNormConfig(1, 2), IMAGES),
    (nn.InstanceNormConfig(2), IMAGES),
    (nn.LocalResponseNormConfig(2), IMAGES),
    (nn.RnnConfig(4, 2, True, hidden_activation="relu"), SEQUENCES),
    (nn.LstmConfig(4, 2, True, gate_activation=nn.HardSigmoidConfig(alpha=0.25)), SEQUENCES),
    (nn.GruConfig(4, 2, False, clip=0.5), SEQUENCES),
    (nn.BiRnnConfig(4, 2, True), SEQUENCES),
    (nn.BiLstmConfig(4, 2, True), SEQUENCES),
    (nn.BiGruConfig(4, 2, True), SEQUENCES),
    (nn.MultiHeadAttentionConfig(4, 2), SEQUENCES),
    (nn.CrossAttentionConfig(4, 5, 2, 1, 3), SEQUENCES + SIGNALS),
    (nn.PositionWiseFeedForwardConfig(4, 6), SEQUENCES),
    (nn.TransformerEncoderConfig(4, 6, 2, 1, norm_first=True), SEQUENCES),
    (nn.TransformerDecoderConfig(4, 6, 2, 1), SEQUENCES * 2),
    (nn.AttentionConfig(4, 2, n_heads_kv=1, window=2, rope=nn.RopeConfig(2)), SEQUENCES),
    (nn.GatedMlpConfig(4, 6), SEQUENCES),
    (nn.GatedDeltaNetConfig(4, 2, n_heads_qk=1, d_key=3), SEQUENCES),
    (nn.GroupedLinearConfig(3, 4, 2), [*VECTORS, np.array([1, 0, 2])]),
    (nn.MixtureOfExpertsConfig(4, 6, n_experts=3, jitter=0.1), SEQUENCES),
    (nn.TransformerBlockConfig(QK_NORM, nn.GatedMlpConfig(4, 6), nn.RmsNormConfig(4)), SEQUENCES),
    (nn.RopeConfig(4, scaling=nn.RopeScaling("dynamic", 2, original_max_positions=2)), SEQUENCES),
    (nn.RelativePositionBiasConfig(2), [np.arange(2), np.arange(3)]),
    (nn.PositionalEncodingConfig(4), SEQUENCES),
    (nn.RotaryEncodingConfig(8, 4), SEQUENCES),
    (nn.CrossEntropyLossConfig(pad_tokens=[0], weights=[1, 2, 3, 4]), [*VECTORS, np.arange(3)]),
    (nn.BinaryCrossEntropyLossConfig(logits=True), [*VECTORS, SHARES > 0.5]),
    (nn.KLDivLossConfig(), [*VECTORS, SHARES]),
    (nn.PoissonNllLossConfig(full=True), [*VECTORS, 4 * SHARES]),
    (nn.MseLossConfig(), PAIRS),
    (nn.LpLossConfig(1.5), PAIRS),
    (nn.HuberLossConfig(1), PAIRS),
    (nn.SmoothL1LossConfig(), PAIRS),
    (nn.CosineEmbeddingLossConfig(), [*PAIRS, SIGNS]),
    (nn.TripletMarginLossConfig(), [*PAIRS, SHARES]),
    (nn.GaussianNLLLossConfig(full=True), [*PAIRS, SHARES + 0.5]),
    (nn.HingeEmbeddingLossConfig(), [normal(3), SIGNS]),
    (nn.SoftMarginLossConfig(), [normal(3), SIGNS]),
    (nn.MarginRankingLossConfig(margin=0.5), [normal(3), normal(3, seed=1), SIGNS]),
    (nn.MultiMarginLossConfig(p=2), [*VECTORS, np.arange(3)]),
    (nn.RNNTLossConfig(), [normal(1, 4, 3, 3), np.array([[1, 2]]), np.array([4]), np.array([2])]),
    (nn.CTCLossConfig(), [normal(4, 1, 3), np.array([[1, 2]]), np.array([4]), np.array([2])]),
]


def build(config, key):
    return config.init(key) if "key" in inspect.signature(config.init).parameters else config.init()
