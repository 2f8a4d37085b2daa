"""Whether a run may resume, and from which checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnjax._utils.files import remove_unfinished
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.train.checkpoint.format import Checkpoint, Position
from burnjax.train.checkpoint.manager import CheckpointManager
from burnjax.train.history import METRICS_FILE, checksum_of, recover_history, write_history
from burnjax.train.options import FREE_ON_RESUME, LearnerOptions
from burnjax.train.prefetch import Prefetcher
from burnjax.train.state import TrainState


def fixed_options(options: LearnerOptions) -> dict[str, Any]:
    """Return those that a resume may not change."""
    free = {"epochs", "max_steps", *FREE_ON_RESUME}
    return options.model_dump(include={*LearnerOptions.model_fields} - free)


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {old.get(name)!r}, and is now {new.get(name)!r}."
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


def refuse_changes(directory: Path, what: str, changes: Sequence[str], advice: str) -> None:
    if changes:
        raise InputError("\n  ".join([f"Cannot resume {directory} with {what}:", *changes, advice]))


def check_unused(manager: CheckpointManager) -> None:
    if manager.files() or (manager.directory / METRICS_FILE).exists():
        raise InputError(
            f"{manager.directory} already holds a run. Pass resume=True to go on with it, "
            "or choose another directory."
        )


def find_checkpoint(
    manager: CheckpointManager,
    settings: dict[str, Any],
    batches: Prefetcher,
    template: TrainState,
    *,
    is_endless: bool,
    strict: bool,
) -> Checkpoint | None:
    """Return the newest one that is whole, and from which each row is seen once an epoch.

    An epoch that `is_endless` cannot start again without losing the whole run.
    """
    damaged, order_has_changed = [], False
    steps = manager.steps()
    for step in (step for step in manager.files() if step > max(steps, default=0)):
        logger.warning("Passing over the checkpoint of step %s, which lacks a shard.", step)
    for step in reversed(steps):
        try:
            checkpoint = Checkpoint.read(manager.path(step), template)
        except InputError as error:
            damaged.append(str(error))
            continue
        position = checkpoint.position
        _check_same_settings(manager.directory, position.settings, settings)
        if position.batches and order_has_changed:
            continue
        repeats = batches.can_resume(
            position.epochs, position.batches, position.checksum, position.loader_state
        )
        if repeats or is_endless or batches.is_one_pass:
            if not repeats:
                _accept_other_batches(position, strict)
            for problem in damaged:
                logger.warning(
                    "Falling back to an earlier checkpoint, past a damaged one. %s", problem
                )
            return checkpoint
        order_has_changed = True
        logger.warning("%s, so that epoch starts again from its first checkpoint.", _why(position))
    if order_has_changed and position.epochs == 0:
        return None
    if steps:
        advice = "Restore one from a backup, or start again in another directory."
        raise InputError("\n  ".join(["No checkpoint can be resumed from.", *damaged, advice]))
    if (log := manager.directory / METRICS_FILE).exists() and log.stat().st_size:
        logger.warning("%s holds no checkpoint, so there is none to go on from.", manager.directory)
    return None


def _check_same_settings(directory: Path, stored: dict[str, Any], new: dict[str, Any]) -> None:
    old = fixed_options(LearnerOptions()) | stored  # An option added since has its default.
    shared = [name for name in old if name in new]  # Only a DataLoader shows its settings.
    changes = changed_settings(*({name: each[name] for name in shared} for each in (old, new)))
    refuse_changes(directory, "other settings", changes, "Undo that, or use a new directory.")


def _why(position: Position) -> str:
    return (
        f"The loader does not repeat the first {position.batches} batches of epoch "
        f"{position.epoch}, as a data.DataLoader of the same data would"
    )


def _accept_other_batches(position: Position, strict: bool) -> None:
    if strict:
        raise InputError(
            f"{_why(position)}. Resume with one that does, or pass strict=False to fit to go on "
            "with the batches that it gives now."
        )
    logger.warning("%s, so the run goes on with other batches.", _why(position))


def rewind(manager: CheckpointManager, position: Position) -> None:
    """Leave the directory as it was at `position`. What is of no use is set aside, not deleted."""
    for step, paths in manager.files().items():
        for path in paths if step > position.steps else ():
            _set_aside(path)
    remove_unfinished(manager.folder)
    remove_unfinished(manager.directory)
    if position.history_length is not None and (manager.directory / METRICS_FILE).exists():
        _set_aside(manager.directory / METRICS_FILE)
    if position.history or (manager.directory / METRICS_FILE).exists():
        write_history(manager.directory, position.history)


def _set_aside(path: Path) -> None:
    path.replace(path.with_suffix(".unusable"))


def restore_history(directory: Path, position: Position) -> None:
    """Give a checkpoint's position its whole history. If that is lost, it stays abridged."""
    length, checksum = position.history_length, position.history_checksum
    if length is None or checksum_of(position.history) == checksum:
        position.history_length = None
    elif (history := recover_history(directory, length, checksum)) is not None:
        position.history, position.history_length = history, None
    else:
        logger.warning(
            "%s is missing or has been changed. Training is not affected, but the history will "
            "lack its tables and its older lines.",
            directory / METRICS_FILE,
        )
    position.history_checksum = checksum_of(position.history)
