"""A pretrained language model beside transformers, PEFT and llama.cpp."""

import argparse
import functools
import shutil
import statistics
from pathlib import Path

import jax
import numpy as np

from benchmarks import measuring
from burnjax import data, metrics, models, nn, optim, train
from burnjax.models._internal import find_pretrained

_BURNJAX, _TORCH = "language_model_in_burnjax", "language_model_in_torch"
_LLAMA_CPP = "language_model_in_llama_cpp"
_PROMPT, _NEW_TOKENS = 16, 128


def _tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 10_000, shape, np.int32)


def report(results: dict, peer: str, unit: str, per_step: int) -> None:
    print(f"{'':24}{unit:>12}{'peak MB':>10}  speed against {peer} (quartiles)")
    for name, result in results.items():
        ratios = np.divide(results[peer]["seconds"], result["seconds"])
        lead = "{1:.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(ratios, [0.25, 0.5, 0.75]))
        rate = per_step / statistics.median(result["seconds"])
        print(f"{name:24}{rate:12.1f}{(result['peak_bytes'] or 0) / 1e6:10.0f}  {lead}")


def lora(args: argparse.Namespace) -> None:
    batch = _tokens(4, 257)
    start = functools.partial(functools.partial, measuring.start_in, name=args.model, batch=batch)
    starts = {"burnjax": start(_BURNJAX, "lora"), "torch-peft": start(_TORCH, "lora")}
    results = measuring.take_turns(starts, args.rounds, round_seconds=12)  # Several steps.
    measuring.check_same_losses(results, "float32")
    report(results, "torch-peft", "tokens/s", batch[:, 1:].size)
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
    report(results, "torch", "tokens/s", _NEW_TOKENS)


def perplexity(args: argparse.Namespace) -> None:
    model = models.from_pretrained(args.model)
    tokenizer = data.load_tokenizer(find_pretrained(args.model).files.first_of("tokenizer.json"))
    windows = data.load_text(args.text, 512, tokenizer=tokenizer, valid_fraction=0).train
    rows = windows.batch(np.linspace(0, len(windows) - 1, 16).astype(int))
    optimizer = optim.SgdConfig().init(0.0)
    learner = train.Learner(train.language_modelling, optimizer, metrics=[metrics.Perplexity()])
    variants = {
        "float32": lambda: model,
        "8 bits": lambda: nn.quantize(model, 8),
        "4 bits": lambda: nn.quantize(model, 4),
        "4 bits, the embedding too": lambda: nn.quantize(model, 4, pattern="*"),
    }
    for name, make in variants.items():
        own = make()
        score = learner.evaluate(own, np.split(rows, 8))["perplexity"]
        size = sum(x.nbytes for x in jax.tree.leaves(own))
        print(f"{name}: a perplexity of {score:.3f}, in {size / 1e6:.0f} MB", flush=True)


def main() -> None:
    tasks = {each.__name__: each for each in (lora, decode, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", type=Path, default=Path("data/bible.txt"), help="for perplexity")
    args = parser.parse_args()
    tasks[args.task](args)


if __name__ == "__main__":
    main()
