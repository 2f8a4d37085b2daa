"""Early stopping, and the choice of the best model."""

import dataclasses
from collections.abc import Sequence

from burnjax.train.history import HistoryEntry


@dataclasses.dataclass(frozen=True)
class Monitor:
    """Judges a history by one metric. It keeps no state, so a resume has none to lose."""

    split: str
    name: str
    higher_is_better: bool
    min_delta: float
    patience: int | None

    def best(self, history: Sequence[HistoryEntry]) -> HistoryEntry | None:
        best, sign = None, 1 if self.higher_is_better else -1
        for entry in history:
            if entry["split"] == self.split and (value := entry.get(self.name)) is not None:
                is_better = best is None or sign * (value - best[self.name]) > self.min_delta
                best = entry if is_better else best
        return best

    def best_step(self, history: Sequence[HistoryEntry]) -> int:
        best = self.best(history)
        return 0 if best is None else int(best["step"])

    def essentials(self, history: Sequence[HistoryEntry]) -> list[HistoryEntry]:
        """Return the few entries from which the best step and the end of patience follow."""
        judged = [entry for entry in history if entry["split"] == self.split]
        best = self.best(judged)
        return [*([best] if best else []), *judged[-(self.patience or 1) :]]

    def is_out_of_patience(self, history: Sequence[HistoryEntry]) -> bool:
        step = self.best_step(history)
        waited = sum(entry["split"] == self.split and entry["step"] > step for entry in history)
        return self.patience is not None and waited >= self.patience
