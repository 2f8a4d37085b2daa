"""The most tokens of a text with a target that a run's model reads."""

import dataclasses

import numpy as np

from burnjax.run import texts
from burnjax.run.config.data.base import PreparedData
from burnjax.run.config.model import ModelSection
from burnjax.run.preprocessing import Preprocessing


def with_text_limit(
    model: ModelSection, prepared: PreparedData, stored: Preprocessing | None
) -> PreparedData:
    """It is `model.max_length`, or else the model's own limit, or else enough for the texts."""
    preprocessing = prepared.preprocessing
    if not texts.reads_texts(preprocessing):
        return prepared
    # From all the rows, so that the seed does not change the model's size.
    counts = np.concatenate(
        [texts.token_counts(texts.texts_of(x), preprocessing) for x in prepared.splits.values()]
    )
    ignores_padding = model.kind is not None  # A user's function may have no mask.
    limit = (
        model.options.get("max_length")
        or (stored.input_shape[0] if stored and stored.tokenizer else None)
        or model.max_tokens(preprocessing)
        or texts.limit_for(int(counts.max()), ignores_padding)
    )
    preprocessing = preprocessing.replace(input_shape=(limit,), variable_length=ignores_padding)
    texts.warn_of_truncation(counts, stored or preprocessing)
    return dataclasses.replace(prepared, preprocessing=preprocessing)
