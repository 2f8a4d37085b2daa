"""Chat tuning, DPO and GRPO with LoRA, beside TRL's trainers."""

import argparse
import functools

import numpy as np

from benchmarks import measuring
from burnjax import data

_WORDS = "the of and to in is that it for as with was on be by at this from or have an they".split()  # noqa: SIM905
_ROWS, _PROMPTS = {"chat": 16, "dpo": 8}, 4
# TRL's settings that could be its fastest. None has its default of activation checkpointing.
_SETTINGS = {
    "chat": {
        "padded": {},
        "by-length": {"train_sampling_strategy": "group_by_length"},
        "padding-free": {"padding_free": True},
        "packed": {"packing": True, "max_length": 512, "per_device_train_batch_size": 2},
    },
    "dpo": {"padded": {}},
    "grpo": {"padded": {}},
}


def rows_for(task: str) -> list[dict]:
    """The texts' lengths are log-normal, as those of real conversations are."""
    rng = np.random.default_rng(0)

    def turn(role: str, median: int) -> list[dict]:
        words = rng.choice(_WORDS, 1 + int(median * rng.lognormal(0, 0.8)))
        return [{"role": role, "content": " ".join(words)}]

    if task == "grpo":
        return [{"prompt": turn("user", 20)} for _ in range(_PROMPTS)]
    answers = ["completion"] if task == "chat" else ["chosen", "rejected"]
    return [
        {"prompt": turn("user", 20)} | {name: turn("assistant", 50) for name in answers}
        for _ in range(_ROWS[task])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=_SETTINGS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl", nargs="*", help="its settings, such as padded or padded-bf16")
    args = parser.parse_args()
    task, rows = args.task, rows_for(args.task)
    options = {"name": args.model, "rows": rows, "batch_size": _ROWS.get(task, 2 * _PROMPTS) // 2}
    start = functools.partial(functools.partial, measuring.start_in, **options)
    starts = {"burnjax": start("post_training_in_burnjax", task)}
    for name in _SETTINGS[task] if args.trl is None else args.trl:
        settings = _SETTINGS[task][name.removesuffix("-bf16")] | {"bf16": name.endswith("-bf16")}
        starts[f"torch-{name}"] = start("post_training_in_trl", task, settings=settings)
    results = measuring.take_turns(starts, args.rounds, round_seconds=0.1)
    fastest = min(list(results)[1:] or results, key=lambda x: np.median(results[x]["seconds"]))
    if task == "grpo":
        measuring.report(results, fastest, "steps/min", 60)
        print("Mean lengths:", {name: np.mean(each["losses"]) for name, each in results.items()})
        return
    tokenizer = data.load_tokenizer(args.model)
    answers = [(row["prompt"], row[name]) for row in rows for name in row if name != "prompt"]
    chats = (data.tokenize_chat(tokenizer, {"messages": x + y})[0] for x, y in answers)
    measuring.report(results, fastest, "tokens/s", sum(len(each["input_ids"]) for each in chats))


if __name__ == "__main__":
    main()
