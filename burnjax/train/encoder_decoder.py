"""An encoder-decoder's loss."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from burnjax._utils.checks import check_rank, check_shape, operand, require
from burnjax.train.dict_batches import labels_of, model_inputs
from burnjax.train.next_token import TokenBatch
from burnjax.train.output import Output


def seq2seq(model: Any, batch: Mapping[str, Any]) -> Output:
    """Cross-entropy of an encoder-decoder's labels, through `ops.linear_cross_entropy`.

    Args:
        model: Such as `models.T5` or `models.Whisper`. It has `features(inputs, decoder_tokens)`,
            the `nn.Linear` `head` that makes logits of them, and `config.decoder_start_token`.
        batch: transformers' dict: `input_ids` and any `attention_mask`, or `input_features`. Its
            `labels` are -100 where ignored, and are padded at the end. The decoder reads them
            behind its start token, unless the batch has `decoder_input_ids`.

    >>> t5 = models.T5Config(8, d_model=4, d_ff=8, d_head=2, n_heads=2, n_layers=1).init(key)
    >>> batch = {"input_ids": jnp.array([[3, 4, 1]]), "labels": jnp.array([[5, 1, -100]])}
    >>> train.seq2seq(t5.valid(), batch).weight.tolist()
    [2]
    """
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "decoder_start_token"):
        raise TypeError(
            f"seq2seq got a {type(model).__name__}, but expected an encoder-decoder such as "
            "models.T5. For a decoder alone, use train.language_modelling."
        )
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"seq2seq got a batch of type {type(batch).__name__}, but expected a dict with "
            "input_ids and labels."
        )
    inputs, options = model_inputs("seq2seq", model, model.features, batch)
    labels, is_scored = labels_of("seq2seq", batch)
    check_rank("seq2seq", "labels", labels, "batch", "steps")
    if batch.get("decoder_input_ids") is None:
        before = jnp.where(is_scored, labels, getattr(config, "pad_token", None) or 0)[:, :-1]
        tokens = jnp.pad(before, [(0, 0), (1, 0)], constant_values=config.decoder_start_token)
    else:
        tokens = operand("seq2seq", batch["decoder_input_ids"], ("int",), "decoder_input_ids")
        check_shape("seq2seq", "decoder_input_ids", tokens, labels.shape)
    found, hidden = TokenBatch(tokens, labels, is_scored), model.features(inputs, tokens, **options)
    losses = found.cross_entropy(model, hidden, will_reduce=True)
    if batch.get("decoder_attention_mask") is not None:
        mask = operand("seq2seq", batch["decoder_attention_mask"]) != 0
        is_at_end = (jnp.cumsum(~mask, 1) == 0) | ~is_scored
        require("seq2seq", "labels", labels, is_at_end, "-100 from the decoder's padding on")
        losses = jnp.where(is_at_end, losses, jnp.nan)  # Under jit, that cannot raise.
    return found.mean_by_token(losses)
