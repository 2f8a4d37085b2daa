"""Whether a run may resume, and from which checkpoint."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from burnjax._utils.files import remove_unfinished
from burnjax._utils.logging import logger
from burnjax.core import InputError, Module
from burnjax.core.constants import stored_numbers, with_numbers
from burnjax.train.batches.prefetch import Prefetcher
from burnjax.train.checkpoint import frozen
from burnjax.train.checkpoint.fingerprint import Fingerprint, changed_shared_settings
from burnjax.train.checkpoint.format import Checkpoint, Position, read_position
from burnjax.train.checkpoint.manager import CHECKPOINTS_FOLDER, CheckpointManager, checkpoint_files
from burnjax.train.distributed import processes_agree
from burnjax.train.history import METRICS_FILE, checksum_of, recover_history, write_history
from burnjax.train.options import FREE_ON_RESUME, LearnerOptions
from burnjax.train.step.compiled import CompiledSteps
from burnjax.train.step.state import TrainState

M = TypeVar("M", bound=Module)


def first_position(options: LearnerOptions, seed: int, batches: Prefetcher) -> Position:
    settings = _fixed_options(options) | {"seed": seed} | batches.settings()
    if not processes_agree([settings, options.epochs, options.max_steps]):
        raise InputError("The processes got different options or data. Give each the same.")
    return Position(settings, muon_follows_layouts=True)


def _fixed_options(options: LearnerOptions) -> dict[str, Any]:
    """Return those that a resume may not change."""
    free = {"epochs", "max_steps", *FREE_ON_RESUME}
    return options.model_dump(include={*LearnerOptions.model_fields} - free)


def refuse_changes(directory: Path, what: str, changes: Sequence[str], advice: str) -> None:
    if changes:
        raise InputError("\n  ".join([f"Cannot resume {directory} with {what}:", *changes, advice]))


def check_unused(manager: CheckpointManager) -> None:
    if manager.files() or (manager.directory / METRICS_FILE).exists():
        raise InputError(
            f"{manager.directory} already holds a run. Pass resume=True to go on with it, "
            "or choose another directory."
        )


def as_checkpointed(model: M, directory: Path) -> M:
    """Give the model what no array of a checkpoint says: LoRA's scales, and a weight's bits."""
    folder, own = directory / CHECKPOINTS_FOLDER, stored_numbers(model)
    files = [path for paths in checkpoint_files(folder).values() for path in paths]
    for path in reversed(files) if own else ():
        with contextlib.suppress(InputError):  # It is a shard, or damaged.
            settings = read_position(path).fingerprint.get("model", {})
            stored = {id: settings.get(f"model.{id}", number) for id, number in own.items()}
            if id := next((id for id in own if own[id] != stored[id]), None):
                logger.warning("The run keeps its %s of %s, and not %s.", id, stored[id], own[id])
            model = with_numbers(model, stored)
            break
    return frozen.with_stored_bits(model, folder) if files else model


def resume_run(
    manager: CheckpointManager,
    steps: CompiledSteps,
    batches: Prefetcher,
    state: TrainState,
    position: Position,
    fingerprint: Fingerprint | None,
    strict: bool,
    begin: Callable[[int], None] | None,
) -> tuple[TrainState, Position]:
    """Return the checkpoint's state and position, or without one those of the start, as given.

    Nothing is written until every check has passed. `begin` is called then, with the step.
    """
    directory, folder, mesh = manager.directory, manager.folder, steps.mesh
    is_endless = batches.batches is None and steps.options.max_steps is not None
    if found := _find_checkpoint(manager, position.settings, batches, state, is_endless, strict):
        found = frozen.with_frozen_weights(found, state.model, folder, mesh)
        state, position = found.restore(state, mesh), found.position
        del found  # It holds a copy of the state.
    _check_length(directory, steps.options, position)
    if fingerprint is not None:
        changes = fingerprint.changes_since(position.fingerprint) if strict else []
        advice = "Undo that, or use a new directory. If you mean it, pass strict=False to fit."
        refuse_changes(directory, "another setup", changes, advice)
        position.fingerprint = fingerprint.facts
    _restore_history(directory, position)
    if not processes_agree(position.steps):
        raise InputError(
            f"This process would resume after step {position.steps}, but another would not. "
            "Give them one directory that they all can read."
        )
    if begin is not None:
        begin(position.steps)
    if manager.is_writer:
        _rewind(manager, position)
    position.frozen_checksum = None
    if steps.objective.train_step is None:  # A user's step may set them, as in a target network.
        position.frozen_checksum = frozen.frozen_checksum(state.model, mesh)
        frozen.write_frozen_weights(state.model, folder, mesh, not position.steps)
    return state, position


def _check_length(directory: Path, options: LearnerOptions, position: Position) -> None:
    name, unit, limit, reached = "epochs", "epoch", options.epochs, position.epoch
    if options.max_steps is not None:
        name, unit, limit, reached = "max_steps", "step", options.max_steps, position.steps
    if reached > limit:
        raise InputError(
            f"{name} is {limit}, but the run in {directory} has reached {unit} {reached}. A "
            "resume can only lengthen a run."
        )


def _find_checkpoint(
    manager: CheckpointManager,
    settings: dict[str, Any],
    batches: Prefetcher,
    template: TrainState,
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
    old = _fixed_options(LearnerOptions()) | stored  # An option added since has its default.
    changes = changed_shared_settings(old, new)  # Only a DataLoader shows its settings.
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


def _rewind(manager: CheckpointManager, position: Position) -> None:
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


def _restore_history(directory: Path, position: Position) -> None:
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
