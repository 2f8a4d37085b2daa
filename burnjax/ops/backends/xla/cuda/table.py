"""The rows of the table that need an NVIDIA card."""

import dataclasses
from typing import Any

from burnjax.ops.backends.xla.cuda import (
    attention_examples,
    cross_entropy as loss,
    cudnn_attention as cudnn,
    delta_rule as delta,
    flash_attention as flash,
    grouped_matmul as grouped,
    matmul,
    quantized,
)
from burnjax.ops.backends.xla.cuda.verification import Check
from burnjax.ops.backends.xla.dispatch import Algorithm as Row, ForeignAlgorithm as Foreign
from burnjax.ops.base import kernels as k

_FWD = Check(attention_examples.fwd, attention_examples.comparable)
_GROUPED: dict[str, Any] = {"supports": grouped.supports, "passes_check": Check(grouped.example)}
_BWD = Check(attention_examples.bwd)


def _both_passes(name: str, module: Any, **options: Any) -> list[Foreign]:
    rules = "cuda", module.supports, module.is_faster
    return [
        Foreign(k.attention_fwd, name, module.fwd, *rules, passes_check=_FWD, **options),
        Foreign(k.attention_bwd, name, module.bwd, *rules, passes_check=_BWD, **options),
    ]


_CUDNN = _both_passes("cudnn", cudnn, has_jax_rules=True)

# fmt: off
ALGORITHMS = (
    Foreign(k.attention_fwd, "decoding_triton", flash.decode, "cuda", flash.supports_decoding,
            flash.is_faster, split=flash.SPLIT, passes_check=_FWD),
    *_CUDNN,
    *_both_passes("triton", flash, split=flash.SPLIT),
    # Even with a dense mask, cuDNN beats the jnp rows.
    *(dataclasses.replace(row, is_faster=lambda *_: True) for row in _CUDNN),
    Row(k.linear_logsumexp_with_grads, "triton", loss.with_grads, "cuda", loss.supports_head),
    Foreign(k.softmax_weights, "triton", loss.softmax_weights, "cuda", loss.supports,
            takes_used=True, split=loss.SPLIT, passes_check=Check(loss.example)),
    Foreign(k.quantized_matmul, "decoding_triton", quantized.matmul, "cuda", quantized.supports,
            quantized.is_faster, split=quantized.SPLIT, passes_check=Check(quantized.example)),
    Foreign(k.grouped_matmul, "triton", grouped.matmul, "cuda", **_GROUPED),
    Foreign(k.grouped_matmul_nt, "triton", grouped.matmul_nt, "cuda", **_GROUPED),
    Foreign(k.grouped_matmul_tn, "triton", grouped.matmul_tn, "cuda", **_GROUPED),
    Foreign(k.chunk_recurrence, "triton", delta.run, "cuda", delta.supports, delta.is_faster,
            split=delta.SPLIT, passes_check=Check(delta.example)),
    Row(k.matmul, "unmerged", matmul.matmul, "cuda", is_faster=matmul.is_faster),
    Row(k.matmul_nt, "unmerged", matmul.matmul_nt, "cuda", is_faster=matmul.is_faster),
)
# fmt: on
