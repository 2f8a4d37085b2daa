"""Choosing the checkpoint to go on from."""

import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from burnjax.core import InputError
from burnjax.train.checkpoint.directory import Checkpoints
from burnjax.train.checkpoint.format import Checkpoint, Position
from burnjax.train.prefetch import Prefetcher


def find_checkpoint(
    checkpoints: Checkpoints, settings: dict[str, Any], feed: Prefetcher, say: Callable[[str], None]
) -> Checkpoint | None:
    """Return the newest one that is whole, and from which each row is seen once an epoch."""
    damaged, order_has_changed = [], False
    for step in reversed(checkpoints.steps()):
        try:
            checkpoint = Checkpoint.read(checkpoints.path(step))
        except InputError as error:
            damaged.append(str(error))
            continue
        position = checkpoint.position
        _check_same_settings(position.settings, settings, checkpoints)
        if position.batches and order_has_changed:
            continue
        if feed.can_resume(position.epochs, position.batches, position.checksum):
            for problem in damaged:
                say(f"Falling back to an earlier checkpoint, past a damaged one. {problem}")
            return checkpoint
        order_has_changed = True
        _explain_restart(feed, position, say)
    if order_has_changed and position.epochs == 0:
        return None
    if checkpoints.steps():
        advice = f"To start again from the first step, move {checkpoints.folder} away."
        raise InputError("\n  ".join(["No checkpoint can be resumed from.", *damaged, advice]))
    return None


def _explain_restart(feed: Prefetcher, position: Position, say: Callable[[str], None]) -> None:
    problem = (
        f"The loader does not repeat the first {position.batches} batches of epoch "
        f"{position.epoch}, as a data.DataLoader would"
    )
    if isinstance(feed.loader, Iterator):
        raise InputError(f"{problem}. Resume with one that does.")
    say(f"{problem}, so that epoch starts again from its first checkpoint.")


def _check_same_settings(old: dict[str, Any], new: dict[str, Any], where: Checkpoints) -> None:
    changes = [
        f"{name} was {old[name]!r}, and is now {new[name]!r}."
        for name in old
        if name in new and old[name] != new[name]
    ]
    if changes:
        headline = f"Cannot resume {where.folder.parent} with other settings:"
        raise InputError("\n  ".join([headline, *changes, "Undo that, or use a new directory."]))


def check_processes_agree(position: Position, epochs: int) -> None:
    facts = json.dumps([position.settings, epochs], sort_keys=True).encode()
    own = np.array([position.steps, zlib.crc32(facts)], np.uint32)
    steps, settings = multihost_utils.process_allgather(own).T
    if len({*settings}) > 1:
        raise InputError("The processes got different options or data. Give each the same.")
    if len({*steps}) > 1:
        raise InputError(
            f"The processes would resume after the steps {steps.tolist()}, but must agree. Give "
            "them one directory that they all can read."
        )
