"""A language model's next-token loss and log-probabilities, which never hold the logits."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array

from burnjax import nn, ops
from burnjax._utils.packing import IGNORED_LABEL
from burnjax._utils.padding import padding_of
from burnjax.core.dtypes import describe, kind_of
from burnjax.core.param import autocast, value_of
from burnjax.train.losses import _on_real_steps, _pair, _warn_of_lost_padding
from burnjax.train.output import AUXILIARY_LOSS, Output

_IGNORED = -(2**31)  # No token, nor a label that someone could have meant.


class LanguageModel(Protocol):
    """What the losses over next tokens need of a model."""

    @property
    def head(self) -> nn.Linear: ...

    def features(self, tokens: Array, /) -> Array: ...


class TokenBatch(NamedTuple):
    """A batch of any form, as `[batch, steps]` arrays. Each target follows its step's token."""

    tokens: Array
    targets: Array
    is_scored: Array
    mask_pad: Array | None = None
    segment_ids: Array | None = None
    scored_steps: Array | None = None  # [batch, fewer]: the only steps that need logits.

    @classmethod
    def of(cls, loss: str, batch: Any, pad_tokens: Sequence[int] = ()) -> Self:
        if isinstance(batch, Mapping):
            found = cls._of_dict(loss, batch)
        else:
            found = cls._of_arrays(loss, batch, warns=not len(pad_tokens))
        is_scored = found.is_scored & ~jnp.isin(found.targets, jnp.array(pad_tokens, int))
        return found._replace(is_scored=is_scored)

    @classmethod
    def _of_arrays(cls, loss: str, batch: Any, warns: bool) -> Self:
        if getattr(batch, "ndim", None) == 2:
            inputs, targets = batch[:, :-1], batch[:, 1:]
            mask = padding_of(batch)
            in_inputs, in_targets = (None, None) if mask is None else (mask[:, :-1], mask[:, 1:])
        else:
            inputs, targets = _pair(loss, batch)
            in_inputs, in_targets = padding_of(inputs), padding_of(targets)
        if in_targets is None and warns:
            _warn_of_lost_padding(loss, targets)
        is_scored = jnp.ones(targets.shape, bool) if in_targets is None else ~in_targets
        return cls(inputs, targets, is_scored, in_inputs)

    @classmethod
    def _of_dict(cls, loss: str, batch: Mapping[str, Any]) -> Self:
        _check_dict(loss, batch)
        tokens, labels = batch["input_ids"], batch.get("labels", batch["input_ids"])
        masks = [x for x in (padding_of(tokens), padding_of(labels)) if x is not None]
        if "attention_mask" in batch:
            masks.append(batch["attention_mask"] == 0)
        mask_pad = jnp.stack(masks).any(0) if masks else None
        segment_ids = batch.get("segment_ids")
        if segment_ids is None and "position_ids" in batch:  # As transformers' collators pack.
            segment_ids = jnp.cumsum(batch["position_ids"] == 0, 1)

        targets = _next(labels, IGNORED_LABEL)
        is_scored = targets != IGNORED_LABEL
        if mask_pad is not None:
            is_scored &= ~mask_pad & ~_next(mask_pad, True)
        if segment_ids is not None:
            is_scored &= segment_ids == _next(segment_ids, 0)
        steps = batch.get("scored_steps")
        return cls(jnp.asarray(tokens), targets, is_scored, mask_pad, segment_ids, steps)

    def beside(self, other: Self) -> Self:
        """Pack two batches' rows end to end, so that one call of the model reads both."""

        def parts(x: Self, start: int) -> list[Array]:
            everywhere = jnp.broadcast_to(jnp.arange(x.tokens.shape[1])[None], x.tokens.shape)
            return [
                *x[:3],
                jnp.zeros_like(x.is_scored) if x.mask_pad is None else x.mask_pad,
                start + x.documents,
                start + (everywhere if x.scored_steps is None else x.scored_steps),
            ]

        pairs = zip(parts(self, 0), parts(other, self.tokens.shape[1]), strict=True)
        joined = type(self)(*(jnp.concatenate(pair, 1) for pair in pairs))
        unused = ("mask_pad", "scored_steps")
        unset: Any = {x: None for x in unused if getattr(self, x) is getattr(other, x) is None}
        return joined._replace(**unset)

    @property
    def documents(self) -> Array:
        """The number of each step's document in its row, from 0."""
        ids = jnp.zeros(self.tokens.shape, int) if self.segment_ids is None else self.segment_ids
        return jnp.pad(jnp.cumsum(ids[:, 1:] != ids[:, :-1], 1), [(0, 0), (1, 0)])

    def sum_by_document(self, values: Array) -> Array:
        """Return `[batch, steps]` sums, of which a row's first are those of its documents."""
        rows = jnp.arange(len(values))[:, None]
        return jnp.zeros_like(values).at[rows, self.documents].add(values)

    def features(self, model: Any) -> Array:
        """Return the hidden states of the steps that need logits."""
        if self.segment_ids is None:
            return self.picked(_on_real_steps(model.features, self.tokens, self.mask_pad))
        if not takes_segments(model):
            raise TypeError(
                f"The batch has packed documents, but {type(model).__name__}.features takes no "
                "segment_ids to keep them apart. Add that argument, or turn packing off."
            )
        padding = {} if self.mask_pad is None else {"mask_pad": self.mask_pad}
        tokens = jnp.where(padding.get("mask_pad", False), 0, self.tokens)
        return self.picked(model.features(tokens, segment_ids=self.segment_ids, **padding))

    def picked(self, values: Array) -> Array:
        if self.scored_steps is None:
            return values
        return values[jnp.arange(len(values))[:, None], self.scored_steps]

    def spread(self, values: Array) -> Array:
        """Undo `picked`, with 0 where nothing is scored, and NaN at a step that was left out."""
        if self.scored_steps is not None:
            whole = jnp.full(self.is_scored.shape, jnp.nan, values.dtype)
            rows = jnp.arange(len(values))[:, None]
            values = whole.at[rows, self.scored_steps].set(values, unique_indices=True)
        return jnp.where(self.is_scored, values, 0)

    def cross_entropy(
        self, model: Any, hidden: Array, temperature: float = 1.0, *, will_reduce: bool = False
    ) -> Array:
        """Return each step's, for `hidden` from `features`."""
        head, targets, bias = model.head, self.targets, value_of(model.head.bias)
        if temperature != 1:
            hidden, bias = hidden / temperature, None if bias is None else bias / temperature
        if kind_of(targets.dtype) == "int":  # The op says what is wrong with any other.
            targets = jnp.where(self.is_scored, jnp.asarray(targets, int), _IGNORED)
        losses = ops.linear_cross_entropy(
            autocast(hidden, head.weight),
            head.matrix,
            self.picked(targets),
            bias,
            pad_tokens=[_IGNORED],
            reduction="none",
            dtype=jnp.promote_types(hidden.dtype, jnp.float32),
            will_reduce=will_reduce or not head.params(),
        )
        return self.spread(losses)

    def log_probs(self, model: Any, temperature: float = 1.0) -> Array:
        return -self.cross_entropy(model, self.features(model), temperature)

    def mean_by_token(self, losses: Array, **extras: Array) -> Output:
        """Return an output in which every scored token of the batch counts the same."""
        count = self.is_scored.sum(1)
        means = {name: x.sum(1) / jnp.maximum(count, 1) for name, x in extras.items()}
        return Output(losses.sum(1) / jnp.maximum(count, 1), weight=count, extras=means or None)


def _next(x: Array, last: int) -> Array:
    wide = x if x.dtype == bool else jnp.asarray(x, int)
    return jnp.pad(wide[:, 1:], [(0, 0), (0, 1)], constant_values=last)


def _check_dict(loss: str, batch: Mapping[str, Any]) -> None:
    tokens: Any = batch.get("input_ids")
    if getattr(tokens, "ndim", None) != 2:
        found = f"the keys {', '.join(map(str, batch))}" if tokens is None else describe(tokens)
        raise ValueError(
            f"{loss} got a batch with {found}, but expected input_ids of shape (batch, steps)."
        )
    for name in ("input_ids", "labels", "attention_mask", "segment_ids", "position_ids"):
        given = batch.get(name, tokens)
        is_float = name != "attention_mask" and kind_of(given.dtype) != "int"
        if given.shape != tokens.shape or is_float:
            raise ValueError(
                f"{loss} got {name} of {describe(given)}, but expected ints of the shape of "
                f"input_ids, {tokens.shape}. Labels are not shifted, and are -100 where ignored."
            )


def takes_segments(model: Any) -> bool:
    parameters = inspect.signature(model.features).parameters
    return "segment_ids" in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def check_language_model(loss: str, model: Any) -> None:
    if hasattr(getattr(model, "config", None), "decoder_start_token"):
        raise TypeError(
            f"{loss} got an encoder-decoder, {type(model).__name__}. Use train.seq2seq."
        )
    if not hasattr(model, "features") or not isinstance(getattr(model, "head", None), nn.Linear):
        raise TypeError(
            f"{loss} got a {type(model).__name__}, but expected a model with a method "
            "features(tokens) and a Linear field named head, such as models.Gpt."
        )
    if not getattr(model, "_predicts_next_token", True):
        raise TypeError(
            f"{loss} got a {type(model).__name__} whose head does not predict the next "
            "token. Use train.classification, or a loss of your own."
        )


def language_modelling(
    model: LanguageModel, batch: Any, *, pad_tokens: Sequence[int] = ()
) -> Output:
    """Cross-entropy of each next token, through `ops.linear_cross_entropy` to save memory.

    Any `nn.auxiliary_loss` of the model is added, and is also logged under that name.

    Args:
        model: It has `features(tokens)`, and the `nn.Linear` `head` that makes logits of them.
        batch: `[batch, steps + 1]` tokens, or `(inputs, targets)` that are already shifted, both
            padded at the end. Or transformers' dict: `input_ids`, and any of `attention_mask`,
            `labels` (not shifted, and -100 where ignored) and `segment_ids` or `position_ids`.
        pad_tokens: Targets that count nowhere, like the padding of a `data.PaddingBatcher`.
    """
    check_language_model("language_modelling", model)
    found = TokenBatch.of("language_modelling", batch, pad_tokens)
    is_pad = jnp.isin(found.tokens, jnp.array(pad_tokens, int))
    if any(not 0 <= token < model.head.d_output for token in pad_tokens):  # They have no embedding.
        found = found._replace(tokens=jnp.where(is_pad, 0, found.tokens))
    is_pad |= False if found.mask_pad is None else found.mask_pad
    hidden, auxiliary = nn.auxiliary_loss(lambda: found.features(model), is_pad)
    output = found.mean_by_token(found.cross_entropy(model, hidden, will_reduce=True))
    if auxiliary is None:
        return output
    return output._replace(loss=output.loss + auxiliary, extras={AUXILIARY_LOSS: auxiliary})


def token_log_probs(model: LanguageModel, batch: Any) -> Array:
    """Return the log-probability of each token after the first, without holding the logits.

    The arguments are those of `language_modelling`. The result is `[batch, steps - 1]`, and 0
    where a token is ignored, is padding, or begins a document.

    >>> model = models.LlamaConfig(8, d_model=4, d_ff=8, n_heads=2, n_layers=1).init(key)
    >>> batch = {"input_ids": jnp.array([[1, 2, 3]]), "labels": jnp.array([[-100, -100, 3]])}
    >>> (train.token_log_probs(model, batch) < 0).tolist()
    [[False, True]]
    """
    check_language_model("token_log_probs", model)
    log_probs = TokenBatch.of("token_log_probs", batch).log_probs(model)
    return log_probs[:, :-1] if isinstance(batch, Mapping) else log_probs
