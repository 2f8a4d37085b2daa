"""T5 and Flan-T5."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from burnjax import nn, ops
from burnjax.core import Config, Module, Param
from burnjax.core.config import FractionBelowOne
from burnjax.core.flatten import FlatModule
from burnjax.core.param import dtype_of, rewrap, uncast
from burnjax.core.records import Record
from burnjax.core.scope import split_key
from burnjax.models.family import (
    Family,
    Fields,
    register_family,
    token_fields,
    written_token_fields,
)
from burnjax.models.generation import Prompt, TextGenerator, rounded_up
from burnjax.models.generation_config import GenerationConfig
from burnjax.models.heads import ACTIVATIONS, ActivationName, normal_linear, normal_mlp
from burnjax.models.layers import check_token, checked_tokens, keys_from
from burnjax.models.origin import PretrainedModel
from burnjax.nn._internal import decode_blocks

_MIN_LENGTH = 64


class T5Output(nn.Linear):
    """An MLP's last layer. A trained T5's outputs pass the range of float16, so it avoids that."""

    def forward(self, x: Array) -> Array:
        layer: nn.Linear = self
        if jnp.dtype(dtype_of(self.weight)) == jnp.float16:
            x = ops.cast(x, jnp.float32)
            layer = FlatModule(self).rebuild(
                lambda leaf: rewrap(leaf.content, leaf.array, compute_dtype=None)
            )
        return nn.Linear.forward(layer, x)


class T5Norm(nn.RmsNorm):
    """It returns from the float32 that `T5Output` gives the residual stream."""

    def forward(self, x: Array) -> Array:
        return ops.cast(super().forward(x), uncast(self.gamma).dtype)


class T5Stack(Module):
    blocks: list[nn.TransformerBlock]
    norm: nn.RmsNorm
    dropout: nn.Dropout

    def forward(self, x: Array, memory: Array | None = None, **masks: Array | None) -> Array:
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x, memory, **masks)
        return self.dropout(self.norm(x))


class T5(TextGenerator, PretrainedModel):
    """A T5 or Flan-T5 encoder-decoder, which returns `[batch, decoder_steps, vocab_size]` logits.

    Attributes:
        embedding: The tokens' embeddings, for both stacks.
        encoder: Pre-norm layers, which share one relative position bias, and a last norm.
        decoder: Likewise, with causal attention and cross-attention.
        head: Makes the logits.
        config: What built the model.

    >>> t5 = models.T5Config(8, d_model=4, d_ff=8, d_head=2, n_heads=2, n_layers=1).init(key)
    >>> t5.valid()(jnp.array([[3, 4, 1]]), jnp.array([[0, 5]])).shape
    (1, 2, 8)
    """

    _continues_prompt: ClassVar[bool] = False

    embedding: nn.Embedding
    encoder: T5Stack
    decoder: T5Stack
    head: nn.Linear
    config: "T5Config"

    tp_plan: ClassVar[Mapping[str, str]] = {"embedding": "rowwise", "head": "colwise"}

    def encode(
        self, tokens: Array, *, mask_pad: Array | None = None, segment_ids: Array | None = None
    ) -> Array:
        """Return the encoder's final hidden states, `[batch, steps, d_model]`."""
        tokens, mask_pad = checked_tokens(tokens, mask_pad)
        return self.encoder(self.embedding(tokens), mask_pad=mask_pad, segment_ids=segment_ids)

    def forward(
        self,
        tokens: Array,
        decoder_tokens: Array,
        *,
        mask_pad: Array | None = None,
        segment_ids: Array | None = None,
        decoder_segment_ids: Array | None = None,
    ) -> Array:
        """Return the logits of the token after each of `decoder_tokens`.

        Args:
            tokens: `[batch, steps]`, the encoder's input.
            decoder_tokens: The targets, shifted right behind `config.decoder_start_token`. Their
                padding goes at the end.
            mask_pad: True at the padding of `tokens`, on either side.
            segment_ids: For packed pairs of texts: each run of equal ids in `tokens` is one input.
            decoder_segment_ids: Likewise for `decoder_tokens`. A run has the id of its input.
        """
        masks = {"segment_ids": segment_ids, "decoder_segment_ids": decoder_segment_ids}
        return self.head(self.features(tokens, decoder_tokens, mask_pad=mask_pad, **masks))

    def features(
        self,
        tokens: Array,
        decoder_tokens: Array,
        *,
        mask_pad: Array | None = None,
        segment_ids: Array | None = None,
        decoder_segment_ids: Array | None = None,
    ) -> Array:
        """Return the decoder's final hidden states, as the head reads them."""
        memory = self.encode(tokens, mask_pad=mask_pad, segment_ids=segment_ids)
        x = checked_tokens(decoder_tokens, None)[0]
        masks = {"segment_ids": decoder_segment_ids, "memory_mask_pad": mask_pad}
        if segment_ids is not None or decoder_segment_ids is not None:
            masks["memory_mask_attn"] = _other_inputs(x.shape, decoder_segment_ids, segment_ids)
        return self._scaled(self.decoder(self.embedding(x), memory, **masks))

    def init_cache(
        self, memory: Array, length: int, *, mask_pad: Array | None = None
    ) -> tuple[nn.KVCache, ...]:
        """Return a KV cache for `length` tokens of `decode`, given the output of `encode`."""
        return tuple(
            block.init_cache(len(memory), length, memory, memory_mask_pad=mask_pad)
            for block in self.decoder.blocks
        )

    def decode(
        self, decoder_tokens: Array, cache: tuple[nn.KVCache, ...]
    ) -> tuple[Array, tuple[nn.KVCache, ...]]:
        """Return the logits of `[batch, steps]` new tokens, and the KV cache with them added."""
        stack, x = self.decoder, self.embedding(checked_tokens(decoder_tokens, None)[0])
        x, cache = decode_blocks(stack.blocks, stack.dropout(x), cache)
        return self.head(self._scaled(stack.dropout(stack.norm(x)))), cache

    def _scaled(self, x: Array) -> Array:
        return ops.mul_scalar(x, x.shape[2] ** -0.5) if self.config.scale_outputs else x

    def _prefill(self, prompt: Prompt, steps: int) -> tuple[Any, Any]:
        batch, length = prompt.tokens.shape
        padded = prompt.padded_to(rounded_up(length, _MIN_LENGTH))
        cache = _encoded(self, padded, rounded_up(steps, _MIN_LENGTH))
        return np.full(batch, self.config.decoder_start_token, np.int32), cache


def _other_inputs(shape: tuple[int, ...], decoder_ids: Array | None, ids: Array | None) -> Array:
    """Mark for each decoder step the encoder's steps that belong to another pair."""
    if ids is None or decoder_ids is None or jnp.shape(decoder_ids) != shape:
        raise ValueError(
            "To pack pairs of texts, T5 needs both segment_ids and decoder_segment_ids, the second "
            f"of shape {shape}."
        )

    def repeats(ids: Array) -> Array:
        """An id may come back later in a row, for another pair."""
        is_first = jnp.diff(ids, axis=1, prepend=ids[:, :1] + 1) != 0
        return jnp.tril((ids[:, :, None] == ids[:, None]) & is_first[:, None]).sum(2)

    ours, theirs = jnp.asarray(decoder_ids), jnp.asarray(ids)
    return (ours[:, :, None] != theirs[:, None]) | (
        repeats(ours)[:, :, None] != repeats(theirs)[:, None]
    )


@functools.partial(jax.jit, static_argnames="length")
def _encoded(model: T5, prompt: Prompt, length: int) -> tuple[nn.KVCache, ...]:
    memory = model.encode(prompt.tokens, mask_pad=prompt.is_padding)
    return model.init_cache(memory, length, mask_pad=prompt.is_padding)


class T5Config(Config):
    """A T5 encoder-decoder. The defaults are those of T5 small.

    Attributes:
        vocab_size: The number of different tokens.
        d_model: The size of the embeddings and of the hidden states.
        d_ff: The hidden size of each MLP.
        d_head: The size of each attention head.
        n_heads: The number of attention heads.
        n_layers: The number of the encoder's layers.
        n_decoder_layers: The decoder's. By default, `n_layers`.
        n_buckets: The number of ranges of distance in the relative position bias.
        max_distance: All longer distances share its bucket.
        activation: The MLP's, by its name in transformers.
        gated: Whether the MLP is gated, as in Flan-T5.
        epsilon: That of the RMS norms.
        dropout: The dropout probability, throughout.
        tie_embeddings: Whether the head shares the embedding's weight.
        scale_outputs: Whether the head's input is divided by `sqrt(d_model)`.
        decoder_start_token: The decoder's first input.
        pad_token: The token that pads a sequence.
        stop_tokens: Those that end a text in `generate`.
        generation: The other defaults of `generate`. Without them, it samples.
    """

    vocab_size: PositiveInt
    d_model: PositiveInt = 512
    d_ff: PositiveInt = 2048
    d_head: PositiveInt = 64
    n_heads: PositiveInt = 8
    n_layers: PositiveInt = 6
    n_decoder_layers: PositiveInt | None = None
    n_buckets: PositiveInt = 32
    max_distance: PositiveInt = 128
    activation: ActivationName = "relu"
    gated: bool = False
    epsilon: PositiveFloat = 1e-6
    dropout: FractionBelowOne = 0.1
    tie_embeddings: bool = True
    scale_outputs: bool = True
    decoder_start_token: NonNegativeInt = 0
    pad_token: NonNegativeInt | None = 0
    stop_tokens: tuple[int, ...] = (1,)
    generation: GenerationConfig | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_token("decoder_start_token", self.decoder_start_token, self.vocab_size)
        return self

    def init(self, key: Array) -> T5:
        """Return a `T5`, with weights drawn from `key`."""
        embedding_key, encoder_key, decoder_key, head_key = split_key(key, 4)
        embedding = nn.EmbeddingConfig(self.vocab_size, self.d_model).init(embedding_key)
        head = nn.Linear(embedding.weight, layout="col")
        if not self.tie_embeddings:
            head = normal_linear(head_key, self.d_model, self.vocab_size, bias=False)
        encoder = self._stack(encoder_key, self.n_layers, is_decoder=False)
        decoder = self._stack(decoder_key, self.n_decoder_layers or self.n_layers, is_decoder=True)
        return T5(embedding, encoder, decoder, head, self)

    def _stack(self, key: Array, n_layers: int, is_decoder: bool) -> T5Stack:
        keys, dropout = keys_from(key), nn.Dropout(self.dropout)
        bias = nn.RelativePositionBiasConfig(
            self.n_heads,
            n_buckets=self.n_buckets,
            max_distance=self.max_distance,
            bidirectional=not is_decoder,
        ).init(next(keys))
        blocks = [
            nn.TransformerBlock(
                self._norm(),
                self._attention(next(keys), is_decoder, bias),
                self._norm(),
                self._mlp(next(keys)),
                dropout=dropout,
                mlp_dropout=dropout,
                cross_attention_norm=self._norm() if is_decoder else None,
                cross_attention=self._attention(next(keys), False, None) if is_decoder else None,
            )
            for _ in range(n_layers)
        ]
        return T5Stack(blocks, self._norm(), dropout)

    def _norm(self) -> T5Norm:
        return T5Norm(nn.RmsNormConfig(self.d_model).init().gamma, self.epsilon)

    def _attention(
        self, key: Array, is_causal: bool, bias: nn.RelativePositionBias | None
    ) -> nn.Attention:
        layer = nn.AttentionConfig(
            self.d_model,
            self.n_heads,
            d_head=self.d_head,
            is_causal=is_causal,
            scale=1.0,
            dropout=self.dropout,
            qkv_bias=False,
            output_bias=False,
            initializer=nn.Normal(0.0, self.d_model**-0.5),
        ).init(key, bias)
        # T5 does not scale its scores, and starts with smaller queries instead.
        weight = Param(layer.query.weight.value * self.d_head**-0.5)
        return layer.replace(query=layer.query.replace(weight=weight))

    def _mlp(self, key: Array) -> Module:
        options: Fields = {"bias": False, "initializer": nn.Normal(0.0, self.d_model**-0.5)}
        if not self.gated:
            mlp = normal_mlp(key, self.d_model, self.d_ff, self.activation, self.dropout, **options)
            return mlp.replace(linear_outer=T5Output(mlp.linear_outer.weight, layout="col"))
        options |= {"dropout": self.dropout, "activation": ACTIVATIONS[self.activation]}
        gated = nn.GatedMlpConfig(self.d_model, self.d_ff, **options).init(key)
        return gated.replace(down=T5Output(gated.down.weight, layout="col"))


def _stack_weights(stack: str, mlp_number: int) -> dict[str, str]:
    block = {
        "attention_norm": "0.layer_norm",
        "attention.position_bias.table": "0.SelfAttention.relative_attention_bias",
        "cross_attention_norm": "1.layer_norm",
        "mlp_norm": f"{mlp_number}.layer_norm",
    }
    for name in ("query", "key", "value", "output"):
        block[f"attention.{name}"] = f"0.SelfAttention.{name[0]}"
        block[f"cross_attention.{name}"] = f"1.EncDecAttention.{name[0]}"
    mlp = {"linear_inner": "wi", "linear_outer": "wo", "gate": "wi_0", "up": "wi_1", "down": "wo"}
    block |= {f"mlp.{ours}": f"{mlp_number}.DenseReluDense.{x}" for ours, x in mlp.items()}
    return {f"{stack}.norm": f"{stack}.final_layer_norm"} | {
        f"{stack}.blocks.{{}}.{ours}": f"{stack}.block.{{}}.layer.{theirs}"
        for ours, theirs in block.items()
    }


@register_family
class T5Family(Family):
    """T5 or Flan-T5, for a table of text pairs."""

    model_type, config_class = "t5", T5Config
    architectures = {"T5ForConditionalGeneration": "seq2seq_lm", "T5WithLMHeadModel": "seq2seq_lm"}
    fields = {
        "vocab_size": "vocab_size",
        "d_model": "d_model",
        "d_ff": "d_ff",
        "d_kv": "d_head",
        "num_heads": "n_heads",
        "num_layers": "n_layers",
        "num_decoder_layers": "n_decoder_layers",
        "relative_attention_num_buckets": "n_buckets",
        "relative_attention_max_distance": "max_distance",
        "layer_norm_epsilon": "epsilon",
        "dropout_rate": "dropout",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_decoder_layers": None,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "dropout_rate": 0.1,
        "feed_forward_proj": "relu",
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }
    weights = {
        "embedding": "shared",
        "head": "lm_head",
        **_stack_weights("encoder", 1),
        **_stack_weights("decoder", 2),
    }
    ignored = ("*.embed_tokens.weight", "*.EncDecAttention.relative_attention_bias.weight")
    learning_rate = 3e-4
    _float32_weights = ("*.mlp.linear_outer.*", "*.mlp.down.*")
    _layer_counts = {"n_layers": "encoder.", "n_decoder_layers": "decoder."}

    def read_config(self, fields: Fields, head: str) -> Fields:
        kind, is_tied = fields["feed_forward_proj"], fields["tie_word_embeddings"]
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        start = fields.get("decoder_start_token_id")
        return {
            **super().read_config(fields, head),
            **token_fields(fields),
            "activation": fields.get("dense_act_fn", activation),
            "gated": fields.get("is_gated_act", kind.startswith("gated-")),
            "tie_embeddings": is_tied,
            "scale_outputs": fields.get("scale_decoder_outputs", is_tied),
            "decoder_start_token": (fields["pad_token_id"] or 0) if start is None else start,
        }

    def write_config(self, config: Any) -> Fields:
        is_usual = config.gated and config.activation == "gelu_new"
        return {
            **super().write_config(config),
            **written_token_fields(config),
            "feed_forward_proj": "gated-" * config.gated
            + ("gelu" if is_usual else config.activation),
            "dense_act_fn": config.activation,
            "tie_word_embeddings": config.tie_embeddings,
            "scale_decoder_outputs": config.scale_outputs,
            "decoder_start_token_id": config.decoder_start_token,
            "is_encoder_decoder": True,
        }

    def _field_name(self, option: str, fields: Mapping[str, Any]) -> str:
        names = {
            "activation": "dense_act_fn" if "dense_act_fn" in fields else "feed_forward_proj",
            "scale_outputs": "scale_decoder_outputs",
        }
        return names.get(option) or super()._field_name(option, fields)

    def _resolve_copies(self, config: Any, tensors: Record) -> None:
        if "shared.weight" not in tensors and "encoder.embed_tokens.weight" in tensors:
            tensors["shared.weight"] = tensors["encoder.embed_tokens.weight"]
