"""Time causal attention and its gradients over ever longer rows, with a window or packed."""

import argparse
import statistics
import time

import jax
import numpy as np

import burnjax as bj
from burnjax import extend, ops

HEADS, WIDTH, REACH = 4, 64, 256
LENGTHS = (4096, 8192, 16384, 32768)
CASES = {  # The backend's options, and the op's.
    "window": ({}, lambda steps: {"window": REACH}),
    "window, in jnp": ({"forbid": "*native"}, lambda steps: {"window": REACH}),
    "packed": ({}, lambda steps: {"segment_ids": np.arange(steps)[None] // REACH}),
}


def compiled(case: str, x: jax.Array) -> jax.stages.Compiled:
    algorithms, masks = CASES[case]
    options = masks(x.shape[2])

    def loss(*operands: jax.Array) -> jax.Array:
        return (ops.attention(*operands, is_causal=True, **options) ** 2).sum()

    with bj.backend(bj.Autodiff(extend.XlaBackend(**algorithms))):
        return jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    bj.retain_memory()
    inputs = [jax.random.normal(jax.random.key(0), (1, HEADS, steps, WIDTH)) for steps in LENGTHS]
    print(f"{'':16}{'tokens':>8}{'ms':>8}{'temp MB':>10}")
    for case in CASES:
        programs, seconds = [compiled(case, x) for x in inputs], [[] for _ in inputs]
        for _ in range(args.rounds + 1):  # The lengths take turns, and the first round warms up.
            for program, x, times in zip(programs, inputs, seconds, strict=True):
                start = time.perf_counter()
                jax.block_until_ready(program(x, x, x))
                times.append(time.perf_counter() - start)
        for steps, program, times in zip(LENGTHS, programs, seconds, strict=True):
            size = program.memory_analysis().temp_size_in_bytes
            print(f"{case:16}{steps:8}{1e3 * statistics.median(times[1:]):8.0f}{size / 1e6:10.0f}")


if __name__ == "__main__":
    main()
