"""Time a training step of Burn's MNIST network in burnjax and in Flax NNX."""

import argparse
import statistics
import time

import jax
import numpy as np

from benchmarks.mnist_network import CLASSES, Contender, build_network, in_burnjax, in_flax

STEPS_PER_ROUND = 10
PAUSE_SECONDS = 0.2  # Lets one contender's threads go idle before the next starts.


class Runner:
    """A contender's step, compiled with its state donated."""

    def __init__(self, contender: Contender) -> None:
        self.state, self.batch = contender.state, contender.batch
        start = time.perf_counter()
        self.step = (
            jax.jit(contender.step, donate_argnums=0).lower(self.state, *self.batch).compile()
        )
        self.compile_seconds = time.perf_counter() - start
        self.temporary_bytes = self.step.memory_analysis().temp_size_in_bytes

    def advance(self) -> jax.Array:
        self.state, loss = self.step(self.state, *self.batch)
        return loss

    def milliseconds_per_step(self) -> float:
        time.sleep(PAUSE_SECONDS)
        self.advance().block_until_ready()
        start = time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            self.advance()
        jax.block_until_ready(self.state)
        return (time.perf_counter() - start) * 1e3 / STEPS_PER_ROUND


def make_runners(batch_size: int, dropout: float) -> list[Runner]:
    rng = np.random.default_rng(0)
    images = jax.device_put(rng.standard_normal((batch_size, 1, 28, 28), np.float32))
    labels = jax.device_put(rng.integers(0, CLASSES, batch_size, np.int32))
    network = build_network(dropout)
    return [Runner(make(network, images, labels)) for make in (in_burnjax, in_flax)]


def check_same_losses(ours: Runner, theirs: Runner) -> None:
    """Losses after the first also depend on the gradients and the optimizer."""
    losses = [[float(runner.advance()) for _ in range(3)] for runner in (ours, theirs)]
    np.testing.assert_allclose(*losses, rtol=1e-3, err_msg="The contenders are not the same model.")


def report(title: str, ours: Runner, theirs: Runner, rounds: int) -> None:
    times = [(ours.milliseconds_per_step(), theirs.milliseconds_per_step()) for _ in range(rounds)]
    print(f"\n{title}\n{'':10}{'ms a step':>10}{'temporary MB':>14}{'compile s':>11}")
    for name, runner, column in zip(
        ("burnjax", "Flax NNX"), (ours, theirs), zip(*times, strict=True), strict=True
    ):
        print(
            f"{name:10}{statistics.median(column):10.1f}"
            f"{runner.temporary_bytes / 1e6:14.1f}{runner.compile_seconds:11.1f}"
        )
    low, median, high = statistics.quantiles(flax / burnjax for burnjax, flax in times)
    print(f"speed against Flax: {median:.2f}x (quartiles {low:.2f} to {high:.2f}, {rounds} rounds)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, batch {args.batch_size}")

    # Each framework draws its own dropout masks, so the losses are compared without dropout.
    runners = make_runners(args.batch_size, dropout=0.0)
    check_same_losses(*runners)
    report("Without dropout", *runners, args.rounds)
    report("With dropout 0.5", *make_runners(args.batch_size, dropout=0.5), args.rounds)


if __name__ == "__main__":
    main()
