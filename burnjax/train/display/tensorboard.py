"""Logs for TensorBoard."""

import importlib.util
from os import PathLike

import jax

from burnjax.core import InputError
from burnjax.train.callbacks import Callback, Progress
from burnjax.train.history import HistoryEntry, scalar_metrics


class TensorBoard(Callback):
    """Writes each line of the history to `directory`, with the throughput and the memory.

    It needs the extra `tensorboard`. A resume hides the steps that it takes again.
    """

    def __init__(self, directory: str | PathLike[str]) -> None:
        if importlib.util.find_spec("tensorboardX") is None:
            raise InputError("TensorBoard logs need tensorboardX. Install burnjax[tensorboard].")
        self._directory = str(directory)

    def on_start(self, progress: Progress) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(
            self._directory,
            purge_step=progress.step + 1,
            flush_secs=30,
            write_to_disk=jax.process_index() == 0,
        )

    def on_entry(self, progress: Progress, entry: HistoryEntry) -> None:
        metrics = {
            f"{name}/{entry['split']}": value for name, value in scalar_metrics(entry).items()
        }
        if entry["split"] != "valid" and (rate := progress.rows_per_second):
            metrics |= {"rows_per_second": rate, "memory_bytes": progress.memory_bytes}
            more = {"tokens_per_second": progress.tokens_per_second, "mfu": progress.mfu}
            metrics |= {name: x for name, x in more.items() if x}
        for tag, value in metrics.items():
            self._writer.add_scalar(tag, value, entry["step"])

    def on_end(self, progress: Progress) -> None:
        self._writer.close()
