"""llama.cpp's architectures: what each reads from a file, and what it cannot compute.

A family names its own as `_gguf`. `writer` is a `gguf.GGUFWriter`.
"""

import abc
import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax._utils.logging import logger
from burnjax.core.records import Record
from burnjax.nn._internal import unscaled_frequencies, yarn_gain


@dataclasses.dataclass(frozen=True)
class Architecture(abc.ABC):
    name: str

    @abc.abstractmethod
    def describe(self, writer: Any, config: Any) -> None:
        """Write the model's sizes and options, or refuse those that llama.cpp would ignore."""

    def arranged(self, name: str, tensor: NDArray[Any], config: Any) -> NDArray[Any]:
        """Return a tensor of PyTorch's layout as the file holds it, under that name."""
        return tensor

    def more_tensors(self, config: Any) -> Record:
        return {}

    def _refusal(self, option: str, value: Any) -> ValueError:
        return ValueError(f"The model has {option}={value!r}, which llama.cpp's {self.name} lacks.")


class Gpt2Architecture(Architecture):
    def describe(self, writer: Any, config: Any) -> None:
        writer.add_context_length(config.max_length)
        writer.add_block_count(config.n_layers)
        writer.add_embedding_length(config.d_model)
        writer.add_feed_forward_length(config._d_ff)
        writer.add_head_count(config.n_heads)
        writer.add_layer_norm_eps(1e-5)


class _RotaryArchitecture(Architecture):
    """For a `LlamaConfig`."""

    def describe(self, writer: Any, config: Any) -> None:
        if config.activation not in ("silu", "swish"):
            raise self._refusal("activation", config.activation)
        writer.add_context_length(_context_length(config))
        writer.add_block_count(config.n_layers)
        writer.add_vocab_size(config.vocab_size)
        writer.add_embedding_length(config.d_model)
        writer.add_feed_forward_length(config.d_ff)
        writer.add_head_count(config.n_heads)
        writer.add_head_count_kv(config.n_heads_kv or config.n_heads)
        writer.add_key_length(config._d_head)
        writer.add_value_length(config._d_head)
        writer.add_layer_norm_rms_eps(config.epsilon)
        writer.add_rope_dimension_count(config._d_head)
        writer.add_rope_freq_base(config.rope_theta)
        if config.rope_scaling is not None and config.rope_scaling.kind != "dynamic":
            self._describe_scaling(writer, config.rope_scaling)

    def _describe_scaling(self, writer: Any, scaling: Any) -> None:
        if scaling.kind not in ("linear", "yarn"):
            raise self._refusal("rope_scaling.kind", scaling.kind)
        writer.add_string(f"{self.name}.rope.scaling.type", scaling.kind)
        writer.add_rope_scaling_factor(scaling.factor)
        if scaling.kind == "yarn":
            for option in ("beta_fast", "beta_slow", "truncate"):
                if getattr(scaling, option) != type(scaling).model_fields[option].default:
                    raise self._refusal(f"rope_scaling.{option}", getattr(scaling, option))
            writer.add_rope_scaling_orig_ctx_len(scaling.original_max_positions)
            if scaling.attention_factor is not None:  # It multiplies YaRN's usual one.
                gain = scaling.attention_factor / yarn_gain(scaling.factor)
                writer.add_rope_scaling_attn_factors(gain)


def _context_length(config: Any) -> int:
    """llama.cpp has neither a window nor dynamic scaling here. A short text needs neither."""
    limits, scaling = {"max_positions": config.max_positions}, config.rope_scaling
    if config.sliding_window and {*range(config.n_layers)} - {*config.full_attention_layers}:
        limits["sliding_window"] = config.sliding_window
    if scaling is not None and scaling.kind == "dynamic":
        limits["dynamic rope_scaling"] = scaling.original_max_positions
    if (reason := min(limits, key=limits.__getitem__)) != "max_positions":
        logger.warning(
            "llama.cpp lacks this model's %s, so the file's context length is %s.",
            reason,
            limits[reason],
        )
    return int(limits[reason])


class LlamaArchitecture(_RotaryArchitecture):
    def _describe_scaling(self, writer: Any, scaling: Any) -> None:
        if scaling.kind != "llama3":
            super()._describe_scaling(writer, scaling)

    def more_tensors(self, config: Any) -> Record:
        """Llama 3's scaling is a divisor for each frequency."""
        if config.rope_scaling is None or config.rope_scaling.kind != "llama3":
            return {}
        scaled = config._rope.init()._frequencies(None, None)
        divisors = unscaled_frequencies(config._d_head, config.rope_theta) / scaled
        return {"rope_freqs.weight": divisors.astype(np.float32)}

    def arranged(self, name: str, tensor: NDArray[Any], config: Any) -> NDArray[Any]:
        """Its RoPE pairs a feature with the next one, and not with that of the other half."""
        if name.split(".")[-2] not in ("attn_q", "attn_k"):
            return tensor
        halves = tensor.reshape(-1, 2, config._d_head // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)


@dataclasses.dataclass(frozen=True)
class QwenArchitecture(_RotaryArchitecture):
    has_own_head_size: bool

    def describe(self, writer: Any, config: Any) -> None:
        if not self.has_own_head_size and config._d_head * config.n_heads != config.d_model:
            raise self._refusal("d_head", config._d_head)
        if config.output_bias:
            raise self._refusal("output_bias", True)
        super().describe(writer, config)
