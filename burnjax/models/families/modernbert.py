"""ModernBERT: a pre-norm BERT with RoPE, a gated MLP, and local attention in most layers."""

from typing import Any, Literal, Self

from jax import Array
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from burnjax import nn
from burnjax.core import InputError, Module, field
from burnjax.core.config import FractionBelowOne
from burnjax.models.embedder import EmbedderConfig
from burnjax.models.encoder import EncoderActivation, EncoderConfig, activation_of
from burnjax.models.families.bert import Bert, BertFamily, BertTransform, architectures_of
from burnjax.models.family import Family, Fields, register_family
from burnjax.models.heads import HeadConfig, embedded, normal_embedding, normal_linear
from burnjax.models.layers import check_token, keys_from
from burnjax.models.pooling import PoolingMode, pooled

_KINDS = {"global": "full_attention", "local": "sliding_attention"}


class ModernBertEmbedding(Module):
    token: nn.Embedding
    norm: nn.LayerNorm
    dropout: nn.Dropout
    pad_token: int | None

    def forward(self, tokens: Array, mask_pad: Any, token_types: Any, segment_ids: Any) -> Array:
        if token_types is not None:
            raise ValueError("The model got token_types, but ModernBERT has none. Leave them out.")
        return self.dropout(self.norm(embedded(self.token, tokens, self.pad_token)))


class ModernBertPooler(Module):
    mode: PoolingMode

    def forward(self, x: Array, mask_pad: Array | None) -> Array:
        return pooled(x, mask_pad, self.mode)


class ModernBert(Bert):
    """A ModernBERT, which is called as a `Bert` is. Every head follows its `transform`.

    >>> config = models.ModernBertConfig(8, d_model=4, d_ff=8, n_heads=2, n_layers=2)
    >>> config.init(key)(jnp.array([[1, 2, 3]])).shape
    (1, 3, 4)
    """

    config: "ModernBertConfig"  # type: ignore[assignment]
    norm: nn.LayerNorm = field(kw_only=True)

    def _after_blocks(self, x: Array) -> Array:
        return self.norm(x)


class ModernBertConfig(EmbedderConfig, EncoderConfig, HeadConfig):
    """A ModernBERT. The defaults are those of ModernBERT base.

    Attributes:
        vocab_size: The number of different tokens.
        head: What the model returns.
        max_positions: The context length that it was trained for. Longer inputs are not refused.
        local_attention: In a local layer, a token sees half so many on either side.
        global_layers: The numbers of the layers that see all tokens. By default, every third.
        global_rope_theta: RoPE's base in those.
        local_rope_theta: That in the others.
        attention_bias: Whether the attention's projections have a bias.
        mlp_bias: Likewise for the MLP.
        norm_bias: Likewise for the norms.
        classifier_bias: Likewise for the dense layer before a head.
        decoder_bias: Likewise for the language-modelling head.
        classifier_activation: Follows that dense layer.
        classifier_pooling: What a sequence classifier reads.
        dropout: The dropout probability on the embeddings.
        mlp_dropout: That inside each MLP.
        classifier_dropout: That before a classifier.
        pad_token: The token that pads a sequence. Its embedding is not trained.
        masks_pad_token: Whether a call without `mask_pad` hides that token.
        tie_embeddings: Whether the language-modelling head shares the embedding's weight.
    """

    vocab_size: PositiveInt
    head: Literal["none", "masked_lm", "sequence_classification", "token_classification"] = "none"
    max_positions: PositiveInt = 8192
    d_ff: PositiveInt = Field(default=1152, kw_only=True)
    n_layers: PositiveInt = Field(default=22, kw_only=True)
    epsilon: PositiveFloat = Field(default=1e-5, kw_only=True)
    local_attention: PositiveInt = 128
    global_layers: tuple[NonNegativeInt, ...] | None = None
    global_rope_theta: PositiveFloat = 160_000.0
    local_rope_theta: PositiveFloat = 10_000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    classifier_bias: bool = False
    decoder_bias: bool = True
    classifier_activation: EncoderActivation = "gelu"
    classifier_pooling: Literal["cls", "mean"] = "cls"
    dropout: FractionBelowOne = 0.0
    mlp_dropout: FractionBelowOne = 0.0
    classifier_dropout: FractionBelowOne = 0.0
    pad_token: NonNegativeInt | None = None
    masks_pad_token: bool = False
    tie_embeddings: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_token("pad_token", self.pad_token, self.vocab_size)
        if self.masks_pad_token and self.pad_token is None:
            raise ValueError("pad_token is required for masks_pad_token.")
        return self

    def init(self, key: Array) -> ModernBert:
        """Return a `ModernBert`, with weights drawn from `key`."""
        keys, width, transform, head = keys_from(key), self.d_model, None, None
        token = normal_embedding(next(keys), self.vocab_size, width)
        embedding: Any = ModernBertEmbedding(
            token, self._norm(), nn.Dropout(self.dropout), self.pad_token
        )
        if self.head != "none":
            dense = normal_linear(next(keys), width, width, self.classifier_bias)
            transform = BertTransform(
                dense, activation_of(self.classifier_activation), self._norm()
            )
            has_bias = self._classifies or self.decoder_bias
            head = normal_linear(next(keys), width, self.d_output or self.vocab_size, has_bias)
            if self.head == "masked_lm" and self.tie_embeddings:
                head = head.replace(weight=token.weight)
        pools = self.head == "sequence_classification"
        pooler: Any = ModernBertPooler(self.classifier_pooling) if pools else None
        dropout = nn.Dropout(self.classifier_dropout * self._classifies)
        parts = (
            embedding,
            self._blocks(keys),
            pooler,
            transform,
            dropout,
            head,
            self.masks_pad_token,
        )
        return ModernBert(*parts, self, norm=self._norm(), pooling=self._pooling(next(keys), width))

    def _kind(self, number: int) -> str:
        is_global = number % 3 == 0 if self.global_layers is None else number in self.global_layers
        return "global" if is_global else "local"

    def _norm(self) -> nn.LayerNorm:
        return nn.LayerNormConfig(self.d_model, epsilon=self.epsilon, bias=self.norm_bias).init()

    def _attention_config(self, number: int) -> Any:
        theta = getattr(self, f"{(kind := self._kind(number))}_rope_theta")
        return (
            super()
            ._attention_config(number)
            .replace(
                rope=nn.RopeConfig(self.d_model // self.n_heads, theta=theta),
                window=self.local_attention // 2 + 1 if kind == "local" else None,
                qkv_bias=self.attention_bias,
                output_bias=self.attention_bias,
            )
        )

    def _mlp(self, key: Array) -> Module:
        return self._gated_mlp(key, self.d_ff, self.activation, self.mlp_bias, self.mlp_dropout)

    def _block(self, key: Array, number: int) -> nn.TransformerBlock:
        block = super()._block(key, number).replace(dropout=nn.Dropout(self.attention_dropout))
        # The embedding has just normalized the first block's input.
        return block if number else block.replace(attention_norm=nn.Sequential())


_TRANSFORM = {"transform.dense": "head.dense", "transform.norm": "head.norm"}
_SAME_NAMES = (
    *("vocab_size", "local_attention", "attention_dropout", "mlp_dropout", "masks_pad_token"),
    *(f"{x}_bias" for x in ("attention", "mlp", "norm", "decoder")),
    *(f"classifier_{x}" for x in ("bias", "activation", "pooling", "dropout")),
)


@register_family
class ModernBertFamily(Family):
    """ModernBERT, for a column of text."""

    model_type, config_class, prefix = "modernbert", ModernBertConfig, "model."
    architectures = architectures_of("ModernBert")
    fields = {name: name for name in _SAME_NAMES} | {
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "max_position_embeddings": "max_positions",
        "hidden_activation": "activation",
        "norm_eps": "epsilon",
        "embedding_dropout": "dropout",
        "pad_token_id": "pad_token",
        "tie_word_embeddings": "tie_embeddings",
    }
    defaults = {name: ModernBertConfig.model_fields[x].default for name, x in fields.items()}
    defaults |= {"vocab_size": 50368, "pad_token_id": 50283, "global_attn_every_n_layers": 3}
    fixed = {"head_dim": None, "is_causal": False, "partial_rotary_factor": 1}
    weights = {
        "embedding.token": "embeddings.tok_embeddings",
        "embedding.norm": "embeddings.norm",
        "blocks.{}.attention_norm": "layers.{}.attn_norm",
        **{f"blocks.{{}}.attention.{x}": "layers.{}.attn.Wqkv" for x in ("query", "key", "value")},
        "blocks.{}.attention.output": "layers.{}.attn.Wo",
        "blocks.{}.mlp_norm": "layers.{}.mlp_norm",
        **{f"blocks.{{}}.mlp.{x}": "layers.{}.mlp.Wi" for x in ("gate", "up")},
        "blocks.{}.mlp.down": "layers.{}.mlp.Wo",
        "norm": "final_norm",
    }
    head_weights = {
        "masked_lm": _TRANSFORM | {"head": "decoder"},
        "sequence_classification": _TRANSFORM | {"head": "classifier"},
        "token_classification": _TRANSFORM | {"head": "classifier"},
    }
    ignored = ("head.*", "decoder.*", "classifier.*")
    scratch_options = {**BertFamily.scratch_options, "d_ff": 192}
    free_options = (*BertFamily.free_options, "mlp_dropout", "classifier_pooling")
    head_layers = (*Family.head_layers, "transform")
    _aliases = {"rope_parameters": "rope_scaling", "sliding_window": "local_attention"}

    def padding_options(self, pad_token: int) -> Fields:
        return {"pad_token": pad_token, "masks_pad_token": True}

    def read_config(self, fields: Fields, head: str) -> Fields:
        options, every = super().read_config(fields, head), fields["global_attn_every_n_layers"]
        if type(every) is not int or every < 1:
            raise InputError(f"global_attn_every_n_layers is {every!r}, but expected 1 or more.")
        layers = range(options["n_layers"])
        kinds = fields.get("layer_types") or [
            _KINDS["local" if x % every else "global"] for x in layers
        ]
        if len(kinds) != len(layers) or {*kinds} - {*_KINDS.values()}:
            raise InputError(
                f"layer_types is {kinds}, but expected for each layer one of {[*_KINDS.values()]}."
            )
        options["global_layers"] = [x for x in layers if kinds[x] == _KINDS["global"]]
        if fields.get("sliding_window"):
            options["local_attention"] = 2 * fields["sliding_window"]
        for ours, theirs in _KINDS.items():
            rope = (fields.get("rope_parameters") or {}).get(theirs) or {}
            rope = rope | (fields.get("rope_scaling") or {})
            is_plain = {rope.get(x, "default") for x in ("rope_type", "type")} == {"default"}
            if not is_plain or rope.get("partial_rotary_factor", 1) != 1:
                raise InputError(f"its RoPE has {rope}, but expected the rope_type 'default'.")
            if theta := rope.get("rope_theta") or fields.get(f"{ours}_rope_theta"):
                options[f"{ours}_rope_theta"] = theta
        return options

    def write_config(self, config: Any) -> Fields:
        thetas = {f"{x}_rope_theta": getattr(config, f"{x}_rope_theta") for x in _KINDS}
        kinds = [_KINDS[config._kind(number)] for number in range(config.n_layers)]
        return super().write_config(config) | thetas | {"layer_types": kinds}
