"""Compare the Learner with a bare jitted step on Fashion-MNIST, and watch its memory."""

import argparse
import statistics
import tempfile
import time

import jax
import numpy as np

from benchmarks.contenders import in_burnjax
from benchmarks.contenders.jitted import OPTIMIZER
from burnjax import data, metrics, models, train

BATCH = 64
STEPS_A_TURN = 40
WARM_UP_TURNS = 2


class TakingTurns(train.Callback):
    """Times a turn of the Learner's steps, and then as many bare ones on batches that are ready."""

    def __init__(self, model, batches) -> None:
        self.state, self.batches = in_burnjax.initial_state(model), jax.device_put(batches)
        self.step = jax.jit(in_burnjax.step, donate_argnums=0)
        self.started, self.turns = time.perf_counter(), []

    def on_step(self, progress: train.Progress) -> None:
        if progress.step % STEPS_A_TURN:
            return
        jax.block_until_ready(progress.state)
        handed_over = time.perf_counter()
        for batch in self.batches:
            self.state, _ = self.step(self.state, *batch)
        jax.block_until_ready(self.state)
        self.turns.append((handed_over - self.started, time.perf_counter() - handed_over))
        self.started = time.perf_counter()


class Memory(train.Callback):
    def on_step(self, progress: train.Progress) -> None:
        if progress.step % 2000 == 0:
            print(f"step {progress.step:6,}: {progress.memory_bytes / 1e6:.1f} MB", flush=True)
        if progress.step == 20_000:
            progress.stop()


def scaled(batch):
    images, labels = batch
    return images.astype(np.float32) / 255, labels


def fit(model, loader, epochs: int, callback: train.Callback) -> None:
    with tempfile.TemporaryDirectory() as directory:
        train.Learner(
            train.classification,
            OPTIMIZER,
            metrics=[metrics.Accuracy()],
            directory=directory,
            epochs=epochs,
            checkpoint_every=100,
            callbacks=[callback],
        ).fit(model, loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("--channels", type=int, nargs="+", default=[16, 48, 64])
    args = parser.parse_args()
    config = models.ConvNetConfig((1, 28, 28), 10, channels=args.channels)
    model = config.init(jax.random.key(0))
    loader = data.DataLoader(data.load_fashion_mnist().train, BATCH, shuffle=True, transform=scaled)
    if args.measure == "memory":
        fit(model, loader, 22, Memory())
        return
    timer = TakingTurns(model, list(loader.read(loader.order(0)[:STEPS_A_TURN], 0)))
    fit(model, loader, 2, timer)
    learner, bare = np.transpose(timer.turns[WARM_UP_TURNS:])
    low, _, high = statistics.quantiles(bare / learner)
    print(
        f"The Learner runs at {bare.sum() / learner.sum():.1%} of the bare step's speed (quartiles "
        f"of the turns: {low:.1%} to {high:.1%}), at {1e3 * learner.mean() / STEPS_A_TURN:.1f} ms."
    )


if __name__ == "__main__":
    main()
