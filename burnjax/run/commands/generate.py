"""`burnjax generate`."""

from pathlib import Path
from typing import Any

import jax

from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.core.devices import to_numpy
from burnjax.run.trained import load_run


def generate(run: Path, prompt: str, tokens: int, seed: int, **sampling: Any) -> str:
    """Return the prompt and what the model writes after it."""
    trained = load_run(run)
    model: Any = trained.model
    if trained.preprocessing.tokenizer is None or not hasattr(model, "generate"):
        raise InputError(f"{run} is no GPT trained on text. For a classifier, use burnjax predict.")
    tokenizer = trained.preprocessing.text_tokenizer
    start = tokenizer.encode(prompt or "\n")
    if not len(start):
        raise InputError(f"The prompt {prompt!r} has no tokens. Give another as --prompt.")
    if unknown := tokenizer.count_unknown(start) * bool(prompt):
        logger.warning("Tokens of the prompt that the model does not know: %s.", unknown)
    try:
        drawn = model.generate(start[None], tokens, key=jax.random.key(seed), **sampling)
    except (ValueError, OverflowError) as error:
        raise InputError(str(error)) from None
    drawn = to_numpy(drawn[0])
    whole = tokenizer.decode(drawn[drawn < tokenizer.vocab_size])  # A model may have spare tokens.
    return prompt + whole.removeprefix(tokenizer.decode(start))
