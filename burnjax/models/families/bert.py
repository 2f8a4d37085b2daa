"""BERT: with RoBERTa, XLM-R and DistilBERT, which differ from it in details."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
from jax import Array
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from burnjax import nn, ops
from burnjax._utils.checks import check_shape, operand
from burnjax.core import Module
from burnjax.core.config import FractionBelowOne
from burnjax.core.records import Record
from burnjax.models.embedder import Embedder, EmbedderConfig
from burnjax.models.encoder import ENCODER_FIELDS, EncoderConfig, activation_of
from burnjax.models.family import Family, Fields, register_family
from burnjax.models.heads import (
    HeadConfig,
    check_not_packed,
    embedded,
    normal_embedding,
    normal_linear,
)
from burnjax.models.layers import (
    check_token,
    checked_tokens,
    keys_from,
    positions_of,
)
from burnjax.nn._internal import check_room

_ROBERTAS = ("roberta", "xlm-roberta")


class BertEmbedding(Module):
    token: nn.Embedding
    position: nn.Embedding
    token_type: nn.Embedding | None
    norm: nn.LayerNorm
    dropout: nn.Dropout
    pad_token: int | None
    counts_from_pad_token: bool  # RoBERTa's first position is the one after the pad token.
    max_length: int

    def forward(
        self,
        tokens: Array,
        mask_pad: Array | None,
        token_types: Array | None,
        segment_ids: Array | None = None,
    ) -> Array:
        if segment_ids is None:  # A packed row may be longer than each of its documents may.
            check_room("The model", 0, tokens.shape[1], self.max_length, "Truncate the input.")
        x = embedded(self.token, tokens, self.pad_token)
        if self.token_type is not None:
            types = jnp.zeros_like(tokens) if token_types is None else token_types
            types = operand("The model", types, ("int",), "token_types")
            check_shape("The model", "token_types", types, tokens.shape)
            x = ops.add(x, self.token_type(types))
        elif token_types is not None:
            raise ValueError("The model got token_types, but DistilBERT has none. Leave them out.")
        if self.counts_from_pad_token:
            is_real = jnp.not_equal(tokens, self.pad_token or 0) & (
                True if mask_pad is None else ~mask_pad
            )
            if segment_ids is None:
                counts = is_real.cumsum(1)
            else:
                counts = positions_of(tokens, ~is_real, segment_ids) + 1
            at = jnp.where(is_real, counts, 0) + (self.pad_token or 0)
            positions = embedded(self.position, at, self.pad_token)
        else:
            positions = self.position(positions_of(tokens, mask_pad, segment_ids))
        return self.dropout(self.norm(ops.add(x, positions)))


class BertPooler(Module):
    """Reads each row's first real step, which holds the class token."""

    dropout: nn.Dropout
    dense: nn.Linear
    activation: Module

    def forward(self, x: Array, mask_pad: Array | None) -> Array:
        if mask_pad is not None:
            x = jnp.take_along_axis(x, mask_pad.argmin(1)[:, None, None], 1)
        pooled: Array = self.activation(self.dense(self.dropout(x[:, 0])))
        return pooled


class BertTransform(Module):
    dense: nn.Linear
    activation: Module
    norm: nn.LayerNorm

    def forward(self, x: Array) -> Array:
        return self.norm(self.activation(self.dense(x)))


class Bert(Embedder):
    """A BERT, RoBERTa, XLM-R or DistilBERT encoder over `[batch, steps]` tokens.

    It returns its head's logits: `[batch, d_output]` for sequence classification,
    `[batch, steps, d_output]` for token classification, and `[batch, steps, vocab_size]` for masked
    language modelling. Without a head it returns the hidden states.

    Attributes:
        embedding: The sum of the tokens', their positions' and their types' embeddings, normalized.
        blocks: The post-norm layers.
        pooler: For sequence classification: a dense layer on the class token.
        transform: For masked language modelling: a dense layer and a norm.
        dropout: Comes before a classifier.
        head: Makes the logits, or is None.
        masks_pad_token: Whether `mask_pad` defaults to the places of the pad token.
        config: What built the model.

    >>> config = models.BertConfig(8, d_model=4, d_ff=8, n_heads=2, n_layers=1)
    >>> config.init(key).valid()(jnp.array([[1, 2, 3]])).shape
    (1, 3, 4)
    """

    _predicts_next_token: ClassVar[bool] = False

    embedding: BertEmbedding
    blocks: list[nn.TransformerBlock]
    pooler: BertPooler | None
    transform: BertTransform | None
    dropout: nn.Dropout
    head: nn.Linear | None
    masks_pad_token: bool
    config: "BertConfig"

    def features(
        self,
        tokens: Array,
        *,
        mask_pad: Array | None = None,
        token_types: Array | None = None,
        segment_ids: Array | None = None,
    ) -> Array:
        """Return the final hidden states, `[batch, steps, d_model]`."""
        tokens, mask_pad = self._checked_tokens(tokens, mask_pad)
        x = self.embedding(tokens, mask_pad, token_types, segment_ids)
        for block in self.blocks:
            x = block(x, mask_pad=mask_pad, segment_ids=segment_ids)
        return self._after_blocks(x)

    def _after_blocks(self, x: Array) -> Array:
        return x

    def forward(
        self,
        tokens: Array,
        *,
        mask_pad: Array | None = None,
        token_types: Array | None = None,
        segment_ids: Array | None = None,
    ) -> Array:
        """Return the head's logits, or without a head the hidden states.

        Args:
            tokens: `[batch, steps]`, as are the others.
            mask_pad: True at padding, on either side.
            token_types: By default, 0.
            segment_ids: For packed documents. Each run of equal ids gives what it would in a row
                of its own.
        """
        tokens, mask_pad = self._checked_tokens(tokens, mask_pad)
        x = self.features(
            tokens, mask_pad=mask_pad, token_types=token_types, segment_ids=segment_ids
        )
        if self.pooler is not None:
            check_not_packed(segment_ids)
            x = self.pooler(x, mask_pad)
        if self.transform is not None:
            x = self.transform(x)
        return x if self.head is None else self.head(self.dropout(x))

    def _checked_tokens(self, tokens: Array, mask_pad: Array | None) -> tuple[Array, Array | None]:
        tokens, mask_pad = checked_tokens(tokens, mask_pad)
        if mask_pad is None and self.masks_pad_token:
            mask_pad = jnp.equal(tokens, self.embedding.pad_token or 0)
        return tokens, mask_pad


class BertConfig(EmbedderConfig, EncoderConfig, HeadConfig):
    """A BERT-like encoder. The defaults are those of BERT base.

    Attributes:
        vocab_size: The number of different tokens.
        model_type: Whose details it has, in its embeddings and heads.
        head: What the model returns.
        max_positions: The number of position embeddings. RoBERTa's lengths end `pad_token + 1`
            before it.
        n_token_types: The number of segment embeddings. DistilBERT has none.
        dropout: The dropout probability on the embeddings and before each residual sum.
        classifier_dropout: That before a classifier. By default, `dropout`.
        pad_token: The token that pads a sequence. Its embedding is not trained.
        masks_pad_token: Whether a call without `mask_pad` hides that token.
        tie_embeddings: Whether the language-modelling head shares the embedding's weight.
    """

    vocab_size: PositiveInt
    model_type: Literal["bert", "roberta", "xlm-roberta", "distilbert"] = "bert"
    head: Literal["none", "masked_lm", "sequence_classification", "token_classification"] = "none"
    max_positions: PositiveInt = 512
    n_token_types: PositiveInt = 2
    dropout: FractionBelowOne = 0.1
    attention_dropout: FractionBelowOne = Field(default=0.1, kw_only=True)
    classifier_dropout: FractionBelowOne | None = None
    pad_token: NonNegativeInt | None = None
    masks_pad_token: bool = False
    tie_embeddings: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_token("pad_token", self.pad_token, self.vocab_size)
        if self.pad_token is None and (self.masks_pad_token or self.model_type in _ROBERTAS):
            raise ValueError("pad_token is required, for RoBERTa and for masks_pad_token.")
        return self

    @property
    def _max_length(self) -> int:
        return self.max_positions - ((self.pad_token or 0) + 1) * (self.model_type in _ROBERTAS)

    def init(self, key: Array) -> Bert:
        """Return a `Bert`, with weights drawn from `key`."""
        keys, width, is_roberta = keys_from(key), self.d_model, self.model_type in _ROBERTAS
        head_key, dense_key, is_distilled = next(keys), next(keys), self.model_type == "distilbert"
        embedding = BertEmbedding(
            normal_embedding(next(keys), self.vocab_size, width),
            normal_embedding(next(keys), self.max_positions, width),
            None if is_distilled else normal_embedding(next(keys), self.n_token_types, width),
            self._norm(),
            nn.Dropout(self.dropout),
            self.pad_token,
            is_roberta,
            self._max_length,
        )
        blocks = self._blocks(keys)
        dense, pooler, transform, head = normal_linear(dense_key, width, width), None, None, None
        dropout = self.dropout if self.classifier_dropout is None else self.classifier_dropout
        if self.head == "masked_lm":
            activation = activation_of("gelu" if is_roberta else self.activation)
            transform, dropout = BertTransform(dense, activation, self._norm()), 0.0
            head = normal_linear(head_key, width, self.vocab_size)
            head = head.replace(weight=embedding.token.weight) if self.tie_embeddings else head
        elif self.d_output is not None:
            head = normal_linear(head_key, width, self.d_output)
        if self.head == "sequence_classification":
            activation = nn.Relu() if is_distilled else nn.Tanh()
            pooler = BertPooler(nn.Dropout(dropout * is_roberta), dense, activation)
        parts = pooler, transform, nn.Dropout(dropout), head
        pooling = self._pooling(next(keys), width)
        return Bert(embedding, blocks, *parts, self.masks_pad_token, self, pooling=pooling)

    def _block(self, key: Array, number: int) -> nn.TransformerBlock:
        return (
            super()
            ._block(key, number)
            .replace(
                norm_first=False,
                dropout=nn.Dropout(0.0 if self.model_type == "distilbert" else self.dropout),
                mlp_dropout=nn.Dropout(self.dropout),
            )
        )


def architectures_of(name: str) -> dict[str, str]:
    return {
        f"{name}Model": "none",
        f"{name}ForMaskedLM": "masked_lm",
        f"{name}ForSequenceClassification": "sequence_classification",
        f"{name}ForTokenClassification": "token_classification",
    }


_EMBEDDINGS = {
    "embedding.token": "embeddings.word_embeddings",
    "embedding.position": "embeddings.position_embeddings",
    "embedding.token_type": "embeddings.token_type_embeddings",
    "embedding.norm": "embeddings.LayerNorm",
}


@register_family
class BertFamily(Family):
    """BERT, RoBERTa, XLM-R or DistilBERT, for a column of text."""

    model_type, config_class, prefix = "bert", BertConfig, "bert."
    architectures = architectures_of("Bert") | {"BertForPreTraining": "masked_lm"}
    fields: ClassVar[Mapping[str, str]] = {
        "vocab_size": "vocab_size",
        "max_position_embeddings": "max_positions",
        "type_vocab_size": "n_token_types",
        **ENCODER_FIELDS,
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "classifier_dropout",
        "pad_token_id": "pad_token",
        "masks_pad_token": "masks_pad_token",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "classifier_dropout": None,
        "pad_token_id": 0,
        "masks_pad_token": False,
    }
    fixed = {"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False}
    weights = _EMBEDDINGS | {
        "blocks.{}.attention.query": "encoder.layer.{}.attention.self.query",
        "blocks.{}.attention.key": "encoder.layer.{}.attention.self.key",
        "blocks.{}.attention.value": "encoder.layer.{}.attention.self.value",
        "blocks.{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "blocks.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "blocks.{}.mlp.linear_inner": "encoder.layer.{}.intermediate.dense",
        "blocks.{}.mlp.linear_outer": "encoder.layer.{}.output.dense",
        "blocks.{}.mlp_norm": "encoder.layer.{}.output.LayerNorm",
        "pooler.dense": "pooler.dense",
    }
    head_weights = {
        "masked_lm": {
            "transform.dense": "cls.predictions.transform.dense",
            "transform.norm": "cls.predictions.transform.LayerNorm",
            "head.weight": "cls.predictions.decoder.weight",
            "head.bias": "cls.predictions.bias",
        },
        "sequence_classification": {"head": "classifier"},
        "token_classification": {"head": "classifier"},
    }
    ignored = (
        *("embeddings.position_ids", "embeddings.token_type_ids", "pooler.*", "cls.*", "lm_head.*"),
        *("vocab_*", "pre_classifier.*", "classifier.*", "qa_outputs.*"),
    )
    scratch_options = {
        "head": "sequence_classification",
        "d_model": 128,
        "d_ff": 512,
        "n_heads": 4,
        "n_layers": 2,
    }
    free_options = (*Family.free_options, "masks_pad_token")
    head_layers = (*Family.head_layers, "pooler")

    def read_config(self, fields: Fields, head: str) -> Fields:
        is_tied = head != "masked_lm" or fields.get("tie_word_embeddings") is not False
        return super().read_config(fields, head) | {"tie_embeddings": is_tied}

    def write_config(self, config: Any) -> Fields:
        untied = {} if config.tie_embeddings else {"tie_word_embeddings": False}
        return super().write_config(config) | untied

    def _resolve_copies(self, config: Any, tensors: Record) -> None:
        """transformers computes with the decoder's bias, which it unties along with the weight."""
        for copy, name in self._bias_copy(config).items():
            if copy in tensors:
                tensors[name] = tensors.pop(copy)

    def _copies(self, config: Any) -> Mapping[str, str]:
        return {} if config.tie_embeddings else self._bias_copy(config)

    def _bias_copy(self, config: Any) -> dict[str, str]:
        name = self.head_weights.get(config.head, {}).get("head.bias")
        return {name.removesuffix("bias") + "decoder.bias": name} if name else {}

    def padding_options(self, pad_token: int) -> Fields:
        return {"pad_token": pad_token, "masks_pad_token": True}

    def max_length(self, config: Any) -> int:
        return int(config._max_length)


@register_family
class RobertaFamily(BertFamily):
    model_type, prefix, architectures = "roberta", "roberta.", architectures_of("Roberta")
    kind = "bert"
    defaults = {**BertFamily.defaults, "pad_token_id": 1}
    _has_fixed_pad_token = True  # Its positions count from it.
    head_weights = {
        "masked_lm": {
            "transform.dense": "lm_head.dense",
            "transform.norm": "lm_head.layer_norm",
            "head.weight": "lm_head.decoder.weight",
            "head.bias": "lm_head.bias",
        },
        "sequence_classification": {
            "pooler.dense": "classifier.dense",
            "head": "classifier.out_proj",
        },
        "token_classification": {"head": "classifier"},
    }


@register_family
class XlmRobertaFamily(RobertaFamily):
    model_type, kind, architectures = "xlm-roberta", "bert", architectures_of("XLMRoberta")


@register_family
class DistilBertFamily(BertFamily):
    model_type, prefix, architectures = "distilbert", "distilbert.", architectures_of("DistilBert")
    kind = "bert"
    fields = {
        "vocab_size": "vocab_size",
        "max_position_embeddings": "max_positions",
        "dim": "d_model",
        "hidden_dim": "d_ff",
        "n_heads": "n_heads",
        "n_layers": "n_layers",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "pad_token_id": "pad_token",
        "masks_pad_token": "masks_pad_token",
    }
    defaults = {
        **BertFamily.defaults,
        "activation": "gelu",
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "seq_classif_dropout": 0.2,
    }
    weights = _EMBEDDINGS | {
        "blocks.{}.attention.query": "transformer.layer.{}.attention.q_lin",
        "blocks.{}.attention.key": "transformer.layer.{}.attention.k_lin",
        "blocks.{}.attention.value": "transformer.layer.{}.attention.v_lin",
        "blocks.{}.attention.output": "transformer.layer.{}.attention.out_lin",
        "blocks.{}.attention_norm": "transformer.layer.{}.sa_layer_norm",
        "blocks.{}.mlp.linear_inner": "transformer.layer.{}.ffn.lin1",
        "blocks.{}.mlp.linear_outer": "transformer.layer.{}.ffn.lin2",
        "blocks.{}.mlp_norm": "transformer.layer.{}.output_layer_norm",
    }
    head_weights = {
        "masked_lm": {
            "transform.dense": "vocab_transform",
            "transform.norm": "vocab_layer_norm",
            "head": "vocab_projector",
        },
        "sequence_classification": {"pooler.dense": "pre_classifier", "head": "classifier"},
        "token_classification": {"head": "classifier"},
    }
    _aliases = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }

    def read_config(self, fields: Fields, head: str) -> Fields:
        fields = self._with_aliases_applied(fields)
        dropout = fields["seq_classif_dropout"] if head == "sequence_classification" else None
        return super().read_config(fields, head) | {"classifier_dropout": dropout}

    def write_config(self, config: Any) -> Fields:
        dropout = config.dropout if config.classifier_dropout is None else config.classifier_dropout
        return super().write_config(config) | {"seq_classif_dropout": dropout}
