"""Small models of pretrained families, with random weights, beside transformers."""

import argparse
import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measuring

_BURNJAX, _TORCH = "families_in_burnjax", "families_in_torch"
_BATCH, _STEPS = 4, 512
_SIZES = {"vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 4}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


@dataclasses.dataclass(frozen=True)
class Workload:
    """A language model, as transformers builds it.

    Attributes:
        model_type: With `fields`, its `config.json`.
        settings: For each way in which transformers can run it, the options of `from_pretrained`.
    """

    model_type: str
    fields: Mapping[str, Any]
    settings: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=lambda: {"": {}})


# `batched_mm` is for decoding: it would copy an expert's weights for each token, 13 GB a layer.
_EXPERTS = {x: {"experts_implementation": x} for x in ("eager", "grouped_mm")}
_MOE = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
_MOE |= {"norm_topk_prob": True, "output_router_logits": True}
# The heads are of Qwen3.5's own size. On a CPU, transformers has only its PyTorch delta rule.
_DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "intermediate_size": 896}

WORKLOADS = {
    "qwen3.5": Workload("qwen3_5_text", _SIZES | _ATTENTION | _DELTA),
    "qwen3-moe": Workload("qwen3_moe", _SIZES | _ATTENTION | _MOE, _EXPERTS),
}


def _tokens() -> np.ndarray:
    return np.random.default_rng(0).integers(0, _SIZES["vocab_size"], (_BATCH, _STEPS), np.int32)


def _write(workloads: Mapping[Path, Workload]) -> None:
    with measuring.process_for("torch") as process:
        for folder, each in workloads.items():
            arguments = each.model_type, each.fields, folder
            process.submit(measuring.start_in, _TORCH, "write", *arguments).result()


def _start(module: str, function: str, folder: Path, **options: Any) -> Any:
    return functools.partial(measuring.start_in, module, function, folder, _tokens(), **options)


def _report(results: dict[str, dict], baseline: str) -> None:
    measuring.report(results, baseline, "tokens/s", _BATCH * _STEPS)


def train(name: str, folder: Path, rounds: int) -> None:
    """A step of AdamW in float32, against the fastest of transformers' settings."""
    _write({folder: WORKLOADS[name]})
    peers = {
        f"torch {setting}".strip(): _start(_TORCH, "train", folder, **options)
        for setting, options in WORKLOADS[name].settings.items()
    }
    results = measuring.take_turns({"burnjax": _start(_BURNJAX, "train", folder), **peers}, rounds)
    measuring.check_same_losses(results, "float32")
    _report(results, min(peers, key=lambda x: statistics.median(results[x]["seconds"])))


def more_experts(folder: Path, rounds: int) -> None:
    """The forward pass with eight times the experts, of which a token still uses as many."""
    base, counts = WORKLOADS["qwen3-moe"], [_MOE["num_experts"] * x for x in (1, 8)]
    workloads = {
        folder / f"{count} experts": Workload(base.model_type, base.fields | {"num_experts": count})
        for count in counts
    }
    _write(workloads)
    starts = {path.name: _start(_BURNJAX, "forward", path) for path in workloads}
    _report(measuring.take_turns(starts, rounds), f"{counts[1]} experts")


def main() -> None:
    tasks = {name: functools.partial(train, name) for name in WORKLOADS}
    tasks["more-experts"] = functools.partial(more_experts)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tasks[args.task](Path(folder), args.rounds)


if __name__ == "__main__":
    main()
