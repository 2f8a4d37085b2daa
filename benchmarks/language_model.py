"""A pretrained language model beside transformers, PEFT and llama.cpp."""

import argparse
import functools
import shutil
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import measuring
from burnjax import data, metrics, models, nn, optim, train
from burnjax.models._internal import find_pretrained

_BURNJAX, _TORCH = "language_model_in_burnjax", "language_model_in_torch"
_LLAMA_CPP = "language_model_in_llama_cpp"
_PROMPT, _NEW_TOKENS, _FEW_TOKENS = 16, 128, 32


def _tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 10_000, shape, np.int32)


def lora(args: argparse.Namespace) -> None:
    batch = _tokens(4, 257)
    start = functools.partial(functools.partial, measuring.start_in, name=args.model, batch=batch)
    starts = {"burnjax": start(_BURNJAX, "lora"), "torch-peft": start(_TORCH, "lora")}
    results = measuring.take_turns(starts, args.rounds, round_seconds=12)  # Several steps.
    measuring.check_same_losses(results, "float32")
    measuring.report(results, "torch-peft", "tokens/s", batch[:, 1:].size)
    print(f"burnjax's step compiles in {results['burnjax']['compile_seconds']:.0f} s.")


def decode(args: argparse.Namespace) -> None:
    options = {"name": args.model, "prompt": _tokens(1, _PROMPT), "steps": _NEW_TOKENS}
    start = functools.partial(functools.partial, measuring.start_in, **options)
    starts = {
        "burnjax": start(_BURNJAX, "decode", bits=None),
        "burnjax-8-bit": start(_BURNJAX, "decode", bits=8),
        "burnjax-4-bit": start(_BURNJAX, "decode", bits=4),
        "torch": start(_TORCH, "decode"),
    }
    if shutil.which("llama-server"):
        for bits, name in ((None, "llama.cpp"), (8, "llama.cpp-Q8_0"), (4, "llama.cpp-Q4_0")):
            starts[name] = start(_LLAMA_CPP, "decode", bits=bits)
    results = measuring.take_turns(starts, args.rounds)
    for name in {"burnjax", "llama.cpp"} & {*results}:
        assert results[name]["losses"] == results["torch"]["losses"], f"{name} wrote other tokens."
    measuring.report(results, "torch", "tokens/s", _NEW_TOKENS)


def bfloat16(args: argparse.Namespace) -> None:
    for rows in (1, 12):
        options = {"name": args.model, "prompt": _tokens(rows, _PROMPT), "steps": _FEW_TOKENS}
        start = functools.partial(functools.partial, measuring.start_in, **options)
        starts = {
            f"{name}-{dtype}": start(module, "decode", dtype=dtype)
            for name, module in (("burnjax", _BURNJAX), ("torch", _TORCH))
            for dtype in ("bfloat16", "float32")
        }
        results = measuring.take_turns(starts, args.rounds)
        measuring.report(results, "torch-bfloat16", "tokens/s", rows * _FEW_TOKENS)


def perplexity(args: argparse.Namespace) -> None:
    model = models.from_pretrained(args.model)
    tokenizer = data.load_tokenizer(find_pretrained(args.model).files.first_of("tokenizer.json"))
    windows = data.load_text(args.text, 512, tokenizer=tokenizer, valid_fraction=0).train
    scored = np.linspace(0, len(windows) - 1, 16).astype(int)
    others = np.random.default_rng(0).permutation(np.setdiff1d(range(len(windows)), scored))
    rows, typical = windows.batch(scored), windows.batch(others[:32])[:, :-1]
    optimizer = optim.SgdConfig().init(0.0)
    learner = train.Learner(train.language_modelling, optimizer, metrics=[metrics.Perplexity()])
    variants = {
        "float32": lambda: model,
        "8 bits": lambda: nn.quantize(model, 8),
        "4 bits": lambda: nn.quantize(model, 4),
        "4 bits, calibrated": lambda: nn.quantize(model, 4, calibration=typical),
        "4 bits, the embedding too": lambda: nn.quantize(model, 4, pattern="*"),
    }
    for name, make in variants.items():
        start, own = time.perf_counter(), jax.block_until_ready(make())
        seconds = time.perf_counter() - start
        score = learner.evaluate(own, np.split(rows, 8))["perplexity"]
        size = sum(x.nbytes for x in jax.tree.leaves(own))
        print(
            f"{name}: a perplexity of {score:.3f}, {size / 1e6:.0f} MB, {seconds:.0f} s", flush=True
        )


def main() -> None:
    tasks = {each.__name__: each for each in (lora, decode, bfloat16, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", type=Path, default=Path("data/bible.txt"), help="for perplexity")
    args = parser.parse_args()
    tasks[args.task](args)


if __name__ == "__main__":
    main()
