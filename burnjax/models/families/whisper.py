"""Whisper."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeInt, PositiveInt, model_validator

from burnjax import nn, ops
from burnjax._utils.checks import FLOATS, integer, operand
from burnjax.core import Config, Module, Param
from burnjax.core.config import FractionBelowOne
from burnjax.core.param import dtype_of, shape_of
from burnjax.core.scope import split_key
from burnjax.models.family import (
    Family,
    Fields,
    register_family,
    token_fields,
    written_token_fields,
)
from burnjax.models.heads import (
    ActivationName,
    embedded,
    normal_embedding,
    normal_linear,
    normal_mlp,
)
from burnjax.models.layers import SMALL_NORMAL, check_token, checked_tokens, keys_from
from burnjax.models.origin import PretrainedModel
from burnjax.models.sampling import Sampler
from burnjax.models.spec_augment import SpecAugment, SpecAugmentConfig
from burnjax.models.whisper_generation import WhisperGenerationConfig, whisper_tokens
from burnjax.nn._internal import check_divides, check_room, decode_blocks, position_ids

Cache = tuple[nn.KVCache, ...]


class WhisperEncoder(Module):
    augment: SpecAugment | None
    conv1: nn.Conv1d
    conv2: nn.Conv1d
    position: nn.Embedding
    dropout: nn.Dropout
    blocks: list[nn.TransformerBlock]
    norm: nn.LayerNorm

    def forward(self, features: Array) -> Array:
        x = operand("Whisper", features, FLOATS, "features")
        bins, steps = shape_of(self.conv1.weight)[1], shape_of(self.position.weight)[0]
        if x.shape[1:] != (bins, 2 * steps):
            raise ValueError(
                f"Whisper got features of shape {x.shape}, but expected (batch, {bins}, "
                f"{2 * steps}), as its processor pads them. For longer audio, use "
                "models.transcribe."
            )
        x = ops.cast(x if self.augment is None else self.augment(x), dtype_of(self.conv1.weight))
        x = ops.swap_dims(ops.gelu(self.conv2(ops.gelu(self.conv1(x)))), 1, 2)
        x = self.dropout(ops.add(x, self.position(jnp.arange(steps)[None])))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


class WhisperDecoder(Module):
    position: nn.Embedding
    dropout: nn.Dropout
    blocks: list[nn.TransformerBlock]
    norm: nn.LayerNorm


class Whisper(PretrainedModel):
    """A Whisper speech recognizer, which returns `[batch, decoder_steps, vocab_size]` logits.

    `models.transcribe` takes audio of any length to text, and `train.seq2seq` is its loss.

    Attributes:
        embedding: The tokens' embeddings.
        encoder: Two convolutions, fixed sinusoidal positions, pre-norm layers and a last norm.
        decoder: Learned positions, layers with causal attention and cross-attention, and a norm.
        head: Makes the logits.
        config: What built the model.

    >>> sizes = {"n_mels": 2, "n_frames": 4, "d_model": 4, "n_heads": 1, "n_layers": 1}
    >>> whisper = models.WhisperConfig(8, **sizes).init(key).valid()
    >>> whisper(jnp.ones((1, 2, 4)), jnp.array([[0, 5]])).shape
    (1, 2, 8)
    """

    embedding: nn.Embedding
    encoder: WhisperEncoder
    decoder: WhisperDecoder
    head: nn.Linear
    config: "WhisperConfig"

    tp_plan: ClassVar[Mapping[str, str]] = {"embedding": "rowwise", "head": "colwise"}

    def encode(self, features: Array) -> Array:
        """Return the encoder's final hidden states, `[batch, n_frames / 2, d_model]`."""
        return self.encoder(features)

    def features(self, features: Array, decoder_tokens: Array) -> Array:
        """Return the decoder's final hidden states, which the head reads."""
        memory, tokens = self.encode(features), checked_tokens(decoder_tokens, None)[0]
        check_room("Whisper", 0, tokens.shape[1], self.config.max_length, "Shorten the text.")
        x = self._embedded(tokens, jnp.arange(tokens.shape[1])[None])
        for block in self.decoder.blocks:
            x = block(x, memory)
        return self.decoder.norm(x)

    def forward(self, features: Array, decoder_tokens: Array) -> Array:
        """Return the logits of the token after each of `decoder_tokens`.

        Args:
            features: `[batch, n_mels, n_frames]` log-mel spectrograms. transformers'
                `input_features`.
            decoder_tokens: `[batch, decoder_steps]`, from `config.decoder_start_token` on. Their
                padding goes at the end.
        """
        return self.head(self.features(features, decoder_tokens))

    def init_cache(self, memory: Array, length: int) -> Cache:
        """Return a KV cache for `length` tokens of `decode`, given the output of `encode`."""
        check_room("Whisper", 0, length, self.config.max_length, "Make a shorter cache.")
        return tuple(block.init_cache(len(memory), length, memory) for block in self.decoder.blocks)

    def decode(self, decoder_tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        """Return the logits of `[batch, steps]` new tokens, and the KV cache with them added."""
        tokens = checked_tokens(decoder_tokens, None)[0]
        x = self._embedded(tokens, position_ids.after(cache[0], tokens, None))
        x, cache = decode_blocks(self.decoder.blocks, x, cache)
        return self.head(self.decoder.norm(x)), cache

    def generate(
        self,
        features: Array,
        steps: int | None = None,
        *,
        language: str | None = None,
        task: str | None = None,
        return_timestamps: bool | None = None,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        key: Array | None = None,
        temperature: float | None = None,
        generation_config: WhisperGenerationConfig | None = None,
    ) -> Array:
        """Write the text of one window of audio. What is not passed comes from `config.generation`.

        Args:
            features: `[batch, n_mels, n_frames]`.
            steps: The most new tokens. By default, all that the model has positions for.
            language: A code such as `"en"`, or a name. By default, it is detected for each row.
            task: `"transcribe"`, or `"translate"` into English.
            return_timestamps: Whether each segment of text stands between two timestamp tokens.
            num_beams: Above 1, the width of a beam search.
            length_penalty: That search divides a text's log-probability by its length to this
                power.
            key: The random key to sample with.
            temperature: Above 0, it samples.
            generation_config: Takes the place of the model's.

        Returns:
            The `[batch, steps]` tokens after the prompt. A row that stops repeats its stop token.
        """
        given = {"language": language, "task": task, "return_timestamps": return_timestamps}
        config = self.config._generating(generation_config, **given)
        search: Fields = {"num_beams": num_beams, "length_penalty": length_penalty}
        sampler = Sampler.checked(key, temperature, defaults=config.generation, **search)
        steps = steps if steps is None else integer("generate", "steps", steps, minimum=0)
        features = operand("generate", features, FLOATS, "features")
        return jnp.asarray(whisper_tokens(self.replace(config=config), features, steps, sampler)[0])

    def _embedded(self, tokens: Array, positions: Array) -> Array:
        x = embedded(self.embedding, tokens, self.config.pad_token)
        return self.decoder.dropout(ops.add(x, self.decoder.position(positions)))


class WhisperConfig(Config):
    """A Whisper speech recognizer. The default sizes are those of Whisper tiny.

    Attributes:
        vocab_size: The number of different tokens.
        n_mels: The number of the spectrogram's frequency bins.
        n_frames: The number of its frames, which is even. 3,000 are 30 seconds.
        max_length: The most tokens that the decoder takes.
        d_model: The size of the embeddings and of the hidden states.
        d_ff: The hidden size of the encoder's MLPs.
        n_heads: The number of its attention heads. It must divide `d_model`.
        n_layers: The number of its layers.
        d_decoder_ff: The decoder's `d_ff`. By default, the encoder's.
        n_decoder_heads: Likewise for `n_heads`.
        n_decoder_layers: Likewise for `n_layers`.
        activation: The MLPs', by its name in transformers.
        dropout: The dropout probability on the embeddings and before each residual sum.
        attention_dropout: That on the attention weights.
        activation_dropout: That within each MLP.
        spec_augment: Masks spans of the features in training.
        tie_embeddings: Whether the head shares the embedding's weight.
        decoder_start_token: The decoder's first input.
        pad_token: The token that pads a sequence. Only a tied head trains its embedding.
        stop_tokens: Those that end a text in `generate`.
        generation: The other defaults of `generate`, and the special tokens.
    """

    _generation_class: ClassVar[type] = WhisperGenerationConfig

    vocab_size: PositiveInt
    n_mels: PositiveInt = 80
    n_frames: PositiveInt = 3000
    max_length: PositiveInt = 448
    d_model: PositiveInt = 384
    d_ff: PositiveInt = 1536
    n_heads: PositiveInt = 6
    n_layers: PositiveInt = 4
    d_decoder_ff: PositiveInt | None = None
    n_decoder_heads: PositiveInt | None = None
    n_decoder_layers: PositiveInt | None = None
    activation: ActivationName = "gelu"
    dropout: FractionBelowOne = 0.0
    attention_dropout: FractionBelowOne = 0.0
    activation_dropout: FractionBelowOne = 0.0
    spec_augment: SpecAugmentConfig | None = None
    tie_embeddings: bool = True
    decoder_start_token: NonNegativeInt = 0
    pad_token: NonNegativeInt | None = None
    stop_tokens: tuple[int, ...] = ()
    generation: WhisperGenerationConfig | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        check_divides("n_decoder_heads", self.n_decoder_heads or 1, "d_model", self.d_model)
        if self.n_frames % 2 or self.d_model % 2:
            raise ValueError(f"n_frames and d_model should be even: {self.n_frames, self.d_model}.")
        check_token("decoder_start_token", self.decoder_start_token, self.vocab_size)
        check_token("pad_token", self.pad_token, self.vocab_size)
        return self

    def _generating(self, own: WhisperGenerationConfig | None = None, **options: Any) -> Self:
        """Return it with another generation config, or with those options that are not None."""
        own = own or self.generation or WhisperGenerationConfig()
        if not isinstance(own, WhisperGenerationConfig):
            raise TypeError(
                f"generate got a {type(own).__name__}, which lacks Whisper's special tokens. Pass "
                "model.config.generation.replace(...)."
            )
        given = {name: x for name, x in options.items() if x is not None}
        return self.replace(generation=own.replace(**given))

    def init(self, key: Array) -> Whisper:
        """Return a `Whisper`, with weights drawn from `key`."""
        keys, width, dropout = keys_from(key), self.d_model, nn.Dropout(self.dropout)
        embedding = normal_embedding(next(keys), self.vocab_size, width)
        conv1, conv2 = (
            nn.Conv1dConfig(inputs, width, 3, stride=stride, padding=1).init(next(keys))
            for inputs, stride in ((self.n_mels, 1), (width, 2))
        )
        sizes = self.n_heads, self.d_ff
        encoder = WhisperEncoder(
            SpecAugment(self.spec_augment) if self.spec_augment else None,
            conv1,
            conv2,
            nn.Embedding(Param(_sinusoids(self.n_frames // 2, width))).no_grad(),
            dropout,
            [self._block(next(keys), *sizes, False) for _ in range(self.n_layers)],
            self._norm(),
        )
        sizes = self.n_decoder_heads or self.n_heads, self.d_decoder_ff or self.d_ff
        layers = range(self.n_decoder_layers or self.n_layers)
        position = normal_embedding(next(keys), self.max_length, width)
        blocks = [self._block(next(keys), *sizes, True) for _ in layers]
        head = nn.Linear(embedding.weight, layout="col")
        if not self.tie_embeddings:
            head = normal_linear(next(keys), width, self.vocab_size, bias=False)
        decoder = WhisperDecoder(position, dropout, blocks, self._norm())
        return Whisper(embedding, encoder, decoder, head, self)

    def _norm(self) -> nn.LayerNorm:
        return nn.LayerNormConfig(self.d_model, epsilon=1e-5).init()

    def _block(self, key: Array, n_heads: int, d_ff: int, is_decoder: bool) -> nn.TransformerBlock:
        def attention(key: Array, is_causal: bool) -> nn.Attention:
            options: Fields = {"dropout": self.attention_dropout, "initializer": SMALL_NORMAL}
            config = nn.AttentionConfig(self.d_model, n_heads, is_causal=is_causal, **options)
            layer = config.init(key)
            return layer.replace(key=layer.key.replace(bias=None))

        own_key, cross_key, mlp_key = split_key(key, 3)
        return nn.TransformerBlock(
            self._norm(),
            attention(own_key, is_decoder),
            self._norm(),
            normal_mlp(mlp_key, self.d_model, d_ff, self.activation, self.activation_dropout),
            dropout=nn.Dropout(self.dropout),
            mlp_dropout=nn.Dropout(self.dropout),
            cross_attention_norm=self._norm() if is_decoder else None,
            cross_attention=attention(cross_key, False) if is_decoder else None,
        )


def _sinusoids(steps: int, width: int) -> Array:
    rates = jnp.exp(-jnp.linspace(0, math.log(10_000), width // 2, dtype=jnp.float32))
    angles = jnp.outer(jnp.arange(steps, dtype=jnp.float32), rates)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)


def _stack_weights(stack: str) -> dict[str, str]:
    block = {"mlp.linear_inner": "fc1", "mlp.linear_outer": "fc2", "mlp_norm": "final_layer_norm"}
    projections = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
    for ours, theirs in (("attention", "self_attn"), ("cross_attention", "encoder_attn")):
        block[f"{ours}_norm"] = f"{theirs}_layer_norm"
        block |= {f"{ours}.{name}": f"{theirs}.{x}" for name, x in projections.items()}
    names = {f"blocks.{{}}.{ours}": f"layers.{{}}.{theirs}" for ours, theirs in block.items()}
    names |= {"position": "embed_positions", "norm": "layer_norm"}
    return {f"{stack}.{ours}": f"{stack}.{theirs}" for ours, theirs in names.items()}


@register_family
class WhisperFamily(Family):
    """Whisper, for a table of audio files and their texts."""

    model_type, config_class, prefix = "whisper", WhisperConfig, "model."
    architectures = {"WhisperForConditionalGeneration": "speech_seq2seq_lm"}
    fields = {
        "vocab_size": "vocab_size",
        "num_mel_bins": "n_mels",
        "max_target_positions": "max_length",
        "d_model": "d_model",
        "encoder_ffn_dim": "d_ff",
        "encoder_attention_heads": "n_heads",
        "encoder_layers": "n_layers",
        "decoder_ffn_dim": "d_decoder_ff",
        "decoder_attention_heads": "n_decoder_heads",
        "decoder_layers": "n_decoder_layers",
        "activation_function": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "activation_dropout": "activation_dropout",
        "tie_word_embeddings": "tie_embeddings",
        "decoder_start_token_id": "decoder_start_token",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_mel_bins": 80,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "activation_function": "gelu",
        **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0),
        "tie_word_embeddings": True,
        "decoder_start_token_id": 50257,
        **dict.fromkeys(("pad_token_id", "eos_token_id"), 50256),
    }
    fixed = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
    weights = {
        "embedding": "decoder.embed_tokens",
        "encoder.conv1": "encoder.conv1",
        "encoder.conv2": "encoder.conv2",
        **_stack_weights("encoder"),
        **_stack_weights("decoder"),
    }
    head_weights = {"speech_seq2seq_lm": {"head": "proj_out"}}
    free_options = ("dropout", "attention_dropout", "activation_dropout", "spec_augment")
    learning_rate, batch_size = 1e-5, 8
    _layer_counts = {"n_layers": "encoder.", "n_decoder_layers": "decoder."}

    def read_config(self, fields: Fields, head: str) -> Fields:
        masks = {name: fields[name] for name in SpecAugmentConfig.model_fields if name in fields}
        return {
            **super().read_config(fields, head),
            **token_fields(fields),
            "n_frames": 2 * fields["max_source_positions"],
            "spec_augment": masks if fields.get("apply_spec_augment") else None,
        }

    def write_config(self, config: Any) -> Fields:
        return {
            **super().write_config(config),
            **written_token_fields(config),
            **dict(config.spec_augment or {}),
            "apply_spec_augment": config.spec_augment is not None,
            "max_source_positions": config.n_frames // 2,
            "decoder_ffn_dim": config.d_decoder_ff or config.d_ff,
            "decoder_attention_heads": config.n_decoder_heads or config.n_heads,
            "decoder_layers": config.n_decoder_layers or config.n_layers,
            "is_encoder_decoder": True,
        }

    def max_length(self, config: Any) -> int:
        return int(config.max_length)

    def _field_name(self, option: str, fields: Mapping[str, Any]) -> str:
        is_frames = option == "n_frames"
        return "max_source_positions" if is_frames else super()._field_name(option, fields)
