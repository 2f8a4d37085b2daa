"""Layers and losses, with Burn's config names, defaults and record names.

A config's `init` builds its layer, and takes a key if it draws weights. Images are
`[batch, channels, height, width]`, and sequences `[batch, steps, features]`.
"""

from burnjax._utils.exports import list_exports as _list_exports
from burnjax.nn.activation import (
    Celu as Celu,
    CeluConfig as CeluConfig,
    Elu as Elu,
    EluConfig as EluConfig,
    Gelu as Gelu,
    GeluApproximateConfig as GeluApproximateConfig,
    GeluConfig as GeluConfig,
    HardShrink as HardShrink,
    HardShrinkConfig as HardShrinkConfig,
    HardSigmoid as HardSigmoid,
    HardSigmoidConfig as HardSigmoidConfig,
    HardSwish as HardSwish,
    HardSwishConfig as HardSwishConfig,
    LeakyRelu as LeakyRelu,
    LeakyReluConfig as LeakyReluConfig,
    Mish as Mish,
    MishConfig as MishConfig,
    PRelu as PRelu,
    PReluConfig as PReluConfig,
    Relu as Relu,
    ReluConfig as ReluConfig,
    RRelu as RRelu,
    RReluConfig as RReluConfig,
    Selu as Selu,
    SeluConfig as SeluConfig,
    Shrink as Shrink,
    ShrinkConfig as ShrinkConfig,
    Sigmoid as Sigmoid,
    SigmoidConfig as SigmoidConfig,
    Silu as Silu,
    SiluConfig as SiluConfig,
    Softplus as Softplus,
    SoftplusConfig as SoftplusConfig,
    SoftShrink as SoftShrink,
    SoftShrinkConfig as SoftShrinkConfig,
    Softsign as Softsign,
    SoftsignConfig as SoftsignConfig,
    Tanh as Tanh,
    TanhConfig as TanhConfig,
    Tanhshrink as Tanhshrink,
    TanhshrinkConfig as TanhshrinkConfig,
    Threshold as Threshold,
    ThresholdConfig as ThresholdConfig,
    ThresholdedRelu as ThresholdedRelu,
    ThresholdedReluConfig as ThresholdedReluConfig,
)
from burnjax.nn.attention import Attention as Attention, AttentionConfig as AttentionConfig
from burnjax.nn.containers import Sequential as Sequential
from burnjax.nn.conv import (
    Conv1d as Conv1d,
    Conv1dConfig as Conv1dConfig,
    Conv2d as Conv2d,
    Conv2dConfig as Conv2dConfig,
    Conv3d as Conv3d,
    Conv3dConfig as Conv3dConfig,
    ConvTranspose1d as ConvTranspose1d,
    ConvTranspose1dConfig as ConvTranspose1dConfig,
    ConvTranspose2d as ConvTranspose2d,
    ConvTranspose2dConfig as ConvTranspose2dConfig,
    ConvTranspose3d as ConvTranspose3d,
    ConvTranspose3dConfig as ConvTranspose3dConfig,
    DeformConv2d as DeformConv2d,
    DeformConv2dConfig as DeformConv2dConfig,
)
from burnjax.nn.distance import (
    PairwiseDistance as PairwiseDistance,
    PairwiseDistanceConfig as PairwiseDistanceConfig,
)
from burnjax.nn.dropout import (
    Dropout as Dropout,
    DropoutConfig as DropoutConfig,
    GaussianNoise as GaussianNoise,
    GaussianNoiseConfig as GaussianNoiseConfig,
)
from burnjax.nn.embedding import Embedding as Embedding, EmbeddingConfig as EmbeddingConfig
from burnjax.nn.encoder_decoder import (
    TransformerDecoder as TransformerDecoder,
    TransformerDecoderConfig as TransformerDecoderConfig,
    TransformerDecoderLayer as TransformerDecoderLayer,
    TransformerEncoder as TransformerEncoder,
    TransformerEncoderConfig as TransformerEncoderConfig,
    TransformerEncoderLayer as TransformerEncoderLayer,
)
from burnjax.nn.experts import (
    Experts as Experts,
    GroupedLinear as GroupedLinear,
    GroupedLinearConfig as GroupedLinearConfig,
    MixtureOfExperts as MixtureOfExperts,
    MixtureOfExpertsConfig as MixtureOfExpertsConfig,
    Router as Router,
)
from burnjax.nn.feed_forward import (
    GatedMlp as GatedMlp,
    GatedMlpConfig as GatedMlpConfig,
    Glu as Glu,
    GluConfig as GluConfig,
    PositionWiseFeedForward as PositionWiseFeedForward,
    PositionWiseFeedForwardConfig as PositionWiseFeedForwardConfig,
    SwiGlu as SwiGlu,
    SwiGluConfig as SwiGluConfig,
)
from burnjax.nn.initializers import (
    Constant as Constant,
    KaimingNormal as KaimingNormal,
    KaimingUniform as KaimingUniform,
    Normal as Normal,
    Ones as Ones,
    Orthogonal as Orthogonal,
    Uniform as Uniform,
    XavierNormal as XavierNormal,
    XavierUniform as XavierUniform,
    Zeros as Zeros,
)
from burnjax.nn.interpolate import (
    Fold4d as Fold4d,
    Fold4dConfig as Fold4dConfig,
    Interpolate1d as Interpolate1d,
    Interpolate1dConfig as Interpolate1dConfig,
    Interpolate2d as Interpolate2d,
    Interpolate2dConfig as Interpolate2dConfig,
    PixelShuffle as PixelShuffle,
    PixelShuffleConfig as PixelShuffleConfig,
    PixelUnshuffle as PixelUnshuffle,
    PixelUnshuffleConfig as PixelUnshuffleConfig,
    Unfold4d as Unfold4d,
    Unfold4dConfig as Unfold4dConfig,
)
from burnjax.nn.kv_cache import KVCache as KVCache
from burnjax.nn.linear import Linear as Linear, LinearConfig as LinearConfig
from burnjax.nn.linear_attention import (
    DeltaNetCache as DeltaNetCache,
    GatedDeltaNet as GatedDeltaNet,
    GatedDeltaNetConfig as GatedDeltaNetConfig,
)
from burnjax.nn.load_balancing import (
    Routing as Routing,
    auxiliary_loss as auxiliary_loss,
    load_balancing_loss as load_balancing_loss,
)
from burnjax.nn.lora import (
    apply_lora as apply_lora,
    merge_lora as merge_lora,
    without_adapters as without_adapters,
)
from burnjax.nn.losses.alignment import (
    CTCLoss as CTCLoss,
    CTCLossConfig as CTCLossConfig,
    RNNTLoss as RNNTLoss,
    RNNTLossConfig as RNNTLossConfig,
)
from burnjax.nn.losses.classification import (
    BinaryCrossEntropyLoss as BinaryCrossEntropyLoss,
    BinaryCrossEntropyLossConfig as BinaryCrossEntropyLossConfig,
    CrossEntropyLoss as CrossEntropyLoss,
    CrossEntropyLossConfig as CrossEntropyLossConfig,
    KLDivLoss as KLDivLoss,
    KLDivLossConfig as KLDivLossConfig,
)
from burnjax.nn.losses.margin import (
    HingeEmbeddingLoss as HingeEmbeddingLoss,
    HingeEmbeddingLossConfig as HingeEmbeddingLossConfig,
    MarginRankingLoss as MarginRankingLoss,
    MarginRankingLossConfig as MarginRankingLossConfig,
    MultiMarginLoss as MultiMarginLoss,
    MultiMarginLossConfig as MultiMarginLossConfig,
    SoftMarginLoss as SoftMarginLoss,
    SoftMarginLossConfig as SoftMarginLossConfig,
)
from burnjax.nn.losses.regression import (
    GaussianNLLLoss as GaussianNLLLoss,
    GaussianNLLLossConfig as GaussianNLLLossConfig,
    HuberLoss as HuberLoss,
    HuberLossConfig as HuberLossConfig,
    LpLoss as LpLoss,
    LpLossConfig as LpLossConfig,
    MseLoss as MseLoss,
    MseLossConfig as MseLossConfig,
    PoissonNllLoss as PoissonNllLoss,
    PoissonNllLossConfig as PoissonNllLossConfig,
    SmoothL1Loss as SmoothL1Loss,
    SmoothL1LossConfig as SmoothL1LossConfig,
)
from burnjax.nn.losses.similarity import (
    CosineEmbeddingLoss as CosineEmbeddingLoss,
    CosineEmbeddingLossConfig as CosineEmbeddingLossConfig,
    TripletMarginLoss as TripletMarginLoss,
    TripletMarginLossConfig as TripletMarginLossConfig,
)
from burnjax.nn.masks import (
    generate_autoregressive_mask as generate_autoregressive_mask,
    generate_padding_mask as generate_padding_mask,
)
from burnjax.nn.multi_head_attention import (
    CrossAttention as CrossAttention,
    CrossAttentionConfig as CrossAttentionConfig,
    MultiHeadAttention as MultiHeadAttention,
    MultiHeadAttentionConfig as MultiHeadAttentionConfig,
)
from burnjax.nn.normalization import (
    BatchNorm as BatchNorm,
    BatchNormConfig as BatchNormConfig,
    GroupNorm as GroupNorm,
    GroupNormConfig as GroupNormConfig,
    InstanceNorm as InstanceNorm,
    InstanceNormConfig as InstanceNormConfig,
    LayerNorm as LayerNorm,
    LayerNormConfig as LayerNormConfig,
    LocalResponseNorm as LocalResponseNorm,
    LocalResponseNormConfig as LocalResponseNormConfig,
    RmsNorm as RmsNorm,
    RmsNormConfig as RmsNormConfig,
)
from burnjax.nn.parametrization import (
    Parametrization as Parametrization,
    remove_parametrizations as remove_parametrizations,
)
from burnjax.nn.pooling import (
    AdaptiveAvgPool1d as AdaptiveAvgPool1d,
    AdaptiveAvgPool1dConfig as AdaptiveAvgPool1dConfig,
    AdaptiveAvgPool2d as AdaptiveAvgPool2d,
    AdaptiveAvgPool2dConfig as AdaptiveAvgPool2dConfig,
    AdaptiveAvgPool3d as AdaptiveAvgPool3d,
    AdaptiveAvgPool3dConfig as AdaptiveAvgPool3dConfig,
    AvgPool1d as AvgPool1d,
    AvgPool1dConfig as AvgPool1dConfig,
    AvgPool2d as AvgPool2d,
    AvgPool2dConfig as AvgPool2dConfig,
    AvgPool3d as AvgPool3d,
    AvgPool3dConfig as AvgPool3dConfig,
    LpPool1d as LpPool1d,
    LpPool1dConfig as LpPool1dConfig,
    LpPool2d as LpPool2d,
    LpPool2dConfig as LpPool2dConfig,
    MaxPool1d as MaxPool1d,
    MaxPool1dConfig as MaxPool1dConfig,
    MaxPool2d as MaxPool2d,
    MaxPool2dConfig as MaxPool2dConfig,
    MaxPool3d as MaxPool3d,
    MaxPool3dConfig as MaxPool3dConfig,
)
from burnjax.nn.positional import (
    PositionalEncoding as PositionalEncoding,
    PositionalEncodingConfig as PositionalEncodingConfig,
    RelativePositionBias as RelativePositionBias,
    RelativePositionBiasConfig as RelativePositionBiasConfig,
    RotaryEncoding as RotaryEncoding,
    RotaryEncodingConfig as RotaryEncodingConfig,
)
from burnjax.nn.quantization import dequantize as dequantize, quantize as quantize
from burnjax.nn.rnn import (
    BiGru as BiGru,
    BiGruConfig as BiGruConfig,
    BiLstm as BiLstm,
    BiLstmConfig as BiLstmConfig,
    BiRnn as BiRnn,
    BiRnnConfig as BiRnnConfig,
    GateController as GateController,
    Gru as Gru,
    GruConfig as GruConfig,
    Lstm as Lstm,
    LstmConfig as LstmConfig,
    LstmState as LstmState,
    Rnn as Rnn,
    RnnConfig as RnnConfig,
)
from burnjax.nn.rope import Rope as Rope, RopeConfig as RopeConfig, RopeScaling as RopeScaling
from burnjax.nn.sharding import partition_specs as partition_specs
from burnjax.nn.transformer import (
    TransformerBlock as TransformerBlock,
    TransformerBlockConfig as TransformerBlockConfig,
)
from burnjax.nn.weight_normalization import (
    spectral_norm as spectral_norm,
    weight_norm as weight_norm,
)

_list_exports(globals())
