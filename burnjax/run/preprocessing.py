"""All that a prediction needs to know of the training data."""

import functools
import json
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from burnjax.core import Config
from burnjax.data import Tokenizer
from burnjax.data._internal import Encoder, Statistic


class SpeechPreprocessing(Config):
    feature_extractor: dict[str, Any]  # The settings of the model's processor.
    prompt: tuple[int, ...]  # The labels' first tokens.
    stop_token: int
    max_length: int
    language: str | None = None
    task: str | None = None


class Preprocessing(Config):
    """A model sees `(inputs - mean) / std`, and a regression's targets likewise.

    The fields' names are the keys of `preprocessing.json`, and never change.
    """

    task: str  # The name of a `Task`.
    input_shape: tuple[int, ...] = ()
    mean: Statistic | None = None
    std: Statistic | None = None
    per_channel: bool = False  # Whether those go by an image's channels, not by the last dim.
    bit_depth: Literal[8, 16, 32] = 8  # That of image files. Before version 4, all became 8 bits.
    classes: tuple[str, ...] = ()
    target_shape: tuple[int, ...] = ()
    target_mean: Statistic = 0.0
    target_std: Statistic = 1.0
    vocab_size: int | None = None
    pad_token: int | None = None
    tokenizer: dict[str, Any] | None = None
    # Whether a row of tokens may be shorter than `input_shape`, which is then only its limit.
    variable_length: bool = False
    encoding: str = "utf-8"  # Of a text that is not Unicode.
    plain_text: bool = False  # Whether a folder's files are one text, with no token between them.
    table: Encoder | None = None  # Its datasets come with their targets scaled already.
    target_names: tuple[str, ...] = ()  # Of a table's several numeric targets.
    class_counts: tuple[int, ...] = ()  # In the training rows.
    positive_class: str | None = None
    class_weights: tuple[float, ...] = ()
    threshold: float | None = None
    speech: SpeechPreprocessing | None = None
    image_processor: dict[str, Any] | None = None  # The settings of a model's own, if it is used.
    prompt: str = ""  # An embedding model's default, which goes before each text.
    plain_split: bool = False  # Whether the split takes no account of duplicates or time order.
    quantizes_head_alike: bool = False  # Whether 4 bits apply to the head and the embeddings too.
    quantizes_by_division: bool = False  # Or else by the scale's inverse, with other ties.
    exact_split_names: bool = False  # Whether a folder such as `training_set` is a class.
    template_date: str | None = None  # What a chat template takes for today, also after a resume.
    end_token: int | None = None  # That with which the assistant ends its turn.

    @functools.cached_property
    def text_tokenizer(self) -> Tokenizer:
        return Tokenizer.from_json(json.dumps(self.tokenizer))

    def scaled(self, inputs: Any) -> Any:
        if self.mean is None:
            return inputs
        # Subtracting first keeps the digits of 64-bit inputs under a large offset.
        wide = np.float64 if inputs.dtype.itemsize > 4 else np.float32
        mean, std = self._mean_and_std(inputs.ndim, wide)
        return ((inputs - mean) / std).astype(np.float32)

    def unscaled(self, inputs: Any) -> Any:
        if self.mean is None:
            return inputs
        mean, std = self._mean_and_std(inputs.ndim, np.float64)
        return inputs * std + mean

    def _mean_and_std(self, rank: int, dtype: Any) -> list[NDArray[Any]]:
        both = [_along_last(x, rank, dtype) for x in (self.mean, self.std)]
        return [x.reshape(1, -1, 1, 1) for x in both] if self.per_channel else both

    def inputs(self, inputs: Any) -> Any:
        if inputs.dtype.kind in "OU":
            return self.text_tokenizer.encode_padded(inputs, self.input_shape[0])
        return self.scaled(inputs)

    def in_target_units(self, outputs: Any, dtype: Any = np.float32) -> Any:
        """Undo the scaling of `[batch, ...]` outputs or targets."""
        outputs = outputs.reshape(outputs.shape[0], *self.target_shape)
        scales = self.target_std, self.target_mean
        std, mean = (_along_last(x, outputs.ndim, dtype) for x in scales)
        return outputs * std + mean


def _along_last(scale: Any, rank: int, dtype: Any) -> NDArray[Any]:
    return np.array(scale, dtype, ndmin=rank)
