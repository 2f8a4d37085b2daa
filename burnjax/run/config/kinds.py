"""The kinds of Transformer in a config, by default at sizes that a CPU can train."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from burnjax import models
from burnjax.core.config import FractionBelowOne


class SmallGpt(models.GptConfig):
    """GPT-2's architecture, by default at a size that a CPU can train."""

    d_model: PositiveInt = 128
    n_heads: PositiveInt = 4
    n_layers: PositiveInt = 4
    dropout: FractionBelowOne = 0.0


class SmallBert(models.BertConfig):
    """BERT, RoBERTa, XLM-R or DistilBERT, for a column of text."""

    head: Literal["none", "masked_lm", "sequence_classification", "token_classification"] = (
        "sequence_classification"
    )
    max_length: PositiveInt | None = Field(default=None, description="The tokens in a row.")
    d_model: PositiveInt = 128
    d_ff: PositiveInt = 512
    n_heads: PositiveInt = 4
    n_layers: PositiveInt = 2

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (self.max_length or 0) > self._max_length:
            raise ValueError(
                f"max_length is {self.max_length}, but the model has positions for "
                f"{self._max_length} tokens. Lower it."
            )
        return self


class SmallLlama(models.LlamaConfig):
    """Llama, Mistral or Qwen2: a language model, or for data with targets a classifier."""

    max_length: PositiveInt | None = Field(default=None, description="The tokens in a row.")
    d_model: PositiveInt = 128
    d_ff: PositiveInt = 352
    n_heads: PositiveInt = 4
    n_layers: PositiveInt = 4


class SmallVit(models.VitConfig):
    """A Vision Transformer."""

    d_output: PositiveInt = 1000
    d_model: PositiveInt = 128
    d_ff: PositiveInt = 512
    n_heads: PositiveInt = 4
    n_layers: PositiveInt = 4
