"""`embed`, which the text models share."""

from typing import Annotated, Any

from jax import Array
from pydantic import BeforeValidator, Field

from burnjax.core import Config, field
from burnjax.models.layers import checked_tokens
from burnjax.models.origin import PretrainedModel
from burnjax.models.pooling import Pooling, PoolingConfig
from burnjax.models.sentence_transformers import read_pooling


class Embedder(PretrainedModel):
    """The base of the text models whose `features` can be pooled into embeddings."""

    pooling: Pooling | None = field(default=None, kw_only=True)

    def embed(self: Any, tokens: Array, *, mask_pad: Array | None = None) -> Array:
        """Return `[batch, width]` embeddings, pooled and normalized as `config.pooling` says.

        Args:
            tokens: `[batch, steps]`.
            mask_pad: `[batch, steps]`, true at padding, on either side.
        """
        if self.pooling is None:
            if self.origin is not None:  # A folder with other modules loads, and is refused here.
                read_pooling(self.origin.assets.get)
            raise ValueError(
                f"embed got a {type(self).__name__} without a pooling. Load a folder of "
                'sentence-transformers, or pass pooling="mean" to from_pretrained or to the config.'
            )
        tokens, mask_pad = self._checked_tokens(tokens, mask_pad)
        embeddings: Array = self.pooling(self.features(tokens, mask_pad=mask_pad), mask_pad)
        return embeddings

    def _checked_tokens(self, tokens: Array, mask_pad: Array | None) -> tuple[Array, Array | None]:
        return checked_tokens(tokens, mask_pad)


def _from_mode(value: Any) -> Any:
    return {"modes": [value]} if isinstance(value, str) else value


class EmbedderConfig(Config):
    """The option of a text model that has `embed`.

    Attributes:
        pooling: How `embed` pools the hidden states: a mode such as `"mean"`, or a
            `PoolingConfig`. A folder of sentence-transformers sets it.
    """

    pooling: Annotated[PoolingConfig | None, BeforeValidator(_from_mode)] = Field(
        default=None, kw_only=True
    )

    def _pooling(self, key: Array, d_model: int) -> Pooling | None:
        return None if self.pooling is None else self.pooling.init(key, d_model)
