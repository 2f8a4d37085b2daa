"""Transformer block: its norms, attention and MLP are free parts."""

from collections.abc import Callable

from jax import Array

from burnjax import ops
from burnjax.core import Module, field
from burnjax.nn.dropout import Dropout
from burnjax.nn.grouped_attention import Attention
from burnjax.nn.kv_cache import KVCache

Sublayer = Callable[[Array], Array]


class TransformerBlock(Module):
    """Self-attention, any cross-attention, and an MLP, over `[batch, steps, d_model]`.

    Each of these sublayers `f` has a norm and a residual connection:

        x = x + dropout(f(norm(x)))  # Pre-norm, the default.
        x = norm(x + dropout(f(x)))  # Post-norm, as in BERT.

    Attributes:
        attention_norm: Any module that keeps the shape, as are `mlp_norm` and `mlp`.
        attention: The self-attention.
        dropout: Follows each attention.
        mlp_dropout: Follows the MLP.
        cross_attention: Attends to an encoder's output, with `cross_attention_norm`.

    >>> norm = nn.RmsNormConfig(8)
    >>> attention, mlp = nn.AttentionConfig(8, 2).init(key), nn.GatedMlpConfig(8, 16).init(key)
    >>> nn.TransformerBlock(norm.init(), attention, norm.init(), mlp)(jnp.ones((1, 3, 8))).shape
    (1, 3, 8)
    """

    attention_norm: Module
    attention: Attention
    mlp_norm: Module
    mlp: Module
    norm_first: bool = field(default=True, kw_only=True)
    dropout: Dropout = field(default_factory=lambda: Dropout(0.0), kw_only=True)
    mlp_dropout: Dropout = field(default_factory=lambda: Dropout(0.0), kw_only=True)
    cross_attention_norm: Module | None = field(default=None, kw_only=True)
    cross_attention: Attention | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if (self.cross_attention is None) != (self.cross_attention_norm is None):
            raise ValueError("TransformerBlock needs cross_attention and its norm, or neither.")

    def forward(
        self,
        x: Array,
        memory: Array | None = None,
        *,
        mask_pad: Array | None = None,
        memory_mask_pad: Array | None = None,
    ) -> Array:
        """Run the block. `memory` is for the cross-attention. The masks are true at padding."""
        cross = self._cross_attention_for(memory)
        return self._run(
            self.attention._with_finite_padding("query", x, mask_pad),
            lambda x: self.attention(x, mask_pad=mask_pad),
            cross and (lambda x: cross(x, memory, mask_pad=memory_mask_pad)),
        )

    def init_cache(
        self,
        batch: int,
        length: int,
        memory: Array | None = None,
        *,
        memory_mask_pad: Array | None = None,
    ) -> KVCache:
        """Return a KV cache for `batch` rows of up to `length` steps, with `memory` projected."""
        cache, cross = self.attention.init_cache(batch, length), self._cross_attention_for(memory)
        if cross is None or memory is None:
            return cache
        return cache._replace(memory=cross._memory(memory, memory_mask_pad))

    def decode(
        self, x: Array, cache: KVCache, *, mask_pad: Array | None = None
    ) -> tuple[Array, KVCache]:
        """Run the block on new steps, as `Attention.decode` does."""
        memory, cross = cache.memory, self._cross_attention_for(cache.memory)

        def attend(x: Array) -> Array:
            nonlocal cache
            y, cache = self.attention.decode(x, cache, mask_pad=mask_pad)
            return y

        y = self._run(x, attend, cross and memory and (lambda x: cross._attend_to(x, memory)))
        return y, cache._replace(memory=memory)

    def _cross_attention_for(self, memory: object) -> Attention | None:
        if (memory is None) != (self.cross_attention is None):
            got, has = ("no", "a") if memory is None else ("a", "no")
            raise ValueError(f"TransformerBlock got {got} memory, but has {has} cross-attention.")
        return self.cross_attention

    def _run(self, x: Array, attend: Sublayer, attend_across: Sublayer | None) -> Array:
        for norm, sublayer, dropout in (
            (self.attention_norm, attend, self.dropout),
            (self.cross_attention_norm, attend_across, self.dropout),
            (self.mlp_norm, self.mlp, self.mlp_dropout),
        ):
            if norm is None or sublayer is None:
                continue
            if self.norm_first:
                x = ops.add(x, dropout(sublayer(norm(x))))
            else:
                x = norm(ops.add(x, dropout(sublayer(x))))
        return x
