"""Predicting with a finished run."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from burnjax import data
from burnjax._utils.checks import integer
from burnjax._utils.logging import logger
from burnjax.core import InputError, Module
from burnjax.core.devices import to_numpy
from burnjax.core.dtypes import describe
from burnjax.run import plugins, texts
from burnjax.run.config.data.base import Unlabelled
from burnjax.run.config.data.npz import fitted
from burnjax.run.config.data.sequence_table import SequenceTable
from burnjax.run.config.data.tabular import TableSection
from burnjax.run.tasks import task_of
from burnjax.run.tasks.sequences import SequenceTask
from burnjax.run.trained import Trained, load_run
from burnjax.train._internal import is_ready_model

_BATCHES_SORTED = 50  # Texts are grouped by length within this many batches.


class Predictor:
    """A finished run's model with its preprocessing. `run.load` makes one.

    Attributes:
        model: The trained module, in eval mode.
        classes: The class names, in the order of the logits. A regression has none.
    """

    def __init__(self, _trained: Trained, _batch_size: int | None = None) -> None:
        self.model, self.classes = _trained.model, _trained.preprocessing.classes
        self._trained, self._is_ready = _trained, is_ready_model(_trained.model)
        self._batch_size = _batch_size or _trained.config.train.batch_size

    def predict(self, rows: Any) -> list[dict[str, Any]]:
        """Return a dict for each row, as `burnjax predict --format jsonl` prints them.

        Args:
            rows: For a run on a table: a DataFrame, a list of dicts, or a dict of columns. For one
                on texts, also a list of strings, or for tagged tokens of lists of words. For
                others, an array in the units of the training data. For any run, the paths of files
                or folders, which one on texts takes only as `pathlib.Path`.

        Returns:
            `prediction`, a classifier's `probabilities` by class, and `input` or `row` for where
            the row came from. A table's identifiers and its columns in `data.keep` follow. If a
            text is longer than the model's limit, every row also says whether it was `truncated`.
        """
        return list(self._records(self._inputs(rows)))

    def encode(self, rows: Any) -> NDArray[Any]:
        """Return what the run's ONNX or StableHLO export takes, for rows as in `predict`.

        That is a table's `[rows, width]` features, a text's padded tokens, or unscaled float32
        arrays.
        """
        preprocessing, datasets = self._trained.preprocessing, []
        if isinstance(task_of(preprocessing), SequenceTask):
            raise InputError(
                f"encode is not for a run of {preprocessing.task}. Use the tokenizer or the "
                "processor that `burnjax export --format hub` writes."
            )
        for each in self._inputs(rows):
            texts.truncated(each.dataset, preprocessing)
            datasets.append(each.dataset)
        if preprocessing.variable_length:
            every = [text for dataset in datasets for text in texts.texts_of(dataset)]
            return texts.padded_to_longest(every, preprocessing)
        dtype = np.int32 if preprocessing.vocab_size else np.float32
        parts = [np.empty((0, *preprocessing.input_shape), dtype)]
        for dataset in datasets:
            for x in self._batches(dataset, self._batch_size):
                parts.append(preprocessing.inputs(x) if x.dtype.kind in "OU" else x.astype(dtype))
        return np.concatenate(parts)

    def _inputs(self, rows: Any) -> list[Unlabelled]:
        if isinstance(rows, Iterator):
            rows = list(rows)
        if isinstance(rows, Sized) and not isinstance(rows, str) and len(rows) == 0:
            return []
        paths = self._paths(rows)
        return _with_notes_logged(self._read(paths) if paths else [self._in_memory(rows)])

    def _paths(self, rows: Any) -> list[Path]:
        own = self._trained.preprocessing
        kinds = os.PathLike if own.tokenizer and not own.speech else (os.PathLike, str)
        items = rows if isinstance(rows, list | tuple) else [rows]
        return list(map(Path, items)) if all(isinstance(x, kinds) for x in items) else []

    def _read(self, paths: Sequence[Path]) -> list[Unlabelled]:
        trained = self._trained
        read = trained.config.data.read_unlabelled
        return [read(path, trained.preprocessing, trained.data_keys_set) for path in paths]

    def _in_memory(self, rows: Any) -> Unlabelled:
        preprocessing = self._trained.preprocessing
        if isinstance(section := self._trained.config.data, TableSection | SequenceTable):
            return section.read_rows(rows, preprocessing)
        x = np.asarray(None if isinstance(rows, Mapping) else rows)
        if x.dtype.kind not in "biuf":
            raise InputError(
                f"predict got {describe(rows):.60}, but expected paths, or an array of numbers in "
                f"rows of shape {preprocessing.input_shape}."
            )
        x = fitted("The array", x, preprocessing)
        return Unlabelled(x, {"row": range(len(x))})

    def _records(self, inputs: Sequence[Unlabelled]) -> Iterator[dict[str, Any]]:
        origins = dict.fromkeys(name for each in inputs for name in each.origins)
        kept = dict.fromkeys(name for each in inputs for name in each.kept)
        are_cut = [texts.truncated(each.dataset, self._trained.preprocessing) for each in inputs]
        has_cut = any(each.any() for each in are_cut)
        for each, is_cut in zip(inputs, are_cut, strict=True):
            columns = {**each.kept, **({"truncated": is_cut.tolist()} if has_cut else {})}
            for row, record in enumerate(self._answers(each)):
                yield origins | record | kept | {name: x[row] for name, x in columns.items()}

    def _batches(self, dataset: Any, size: int) -> Iterator[NDArray[Any]]:
        for batch in data.DataLoader(dataset, size, workers=self._trained.config.data.workers):
            yield batch[0] if isinstance(batch, tuple) else batch

    def _output_blocks(self, dataset: Any) -> Iterator[NDArray[np.float64]]:
        """Yield the model's outputs, some rows at a time, in the dataset's order."""
        preprocessing, size = self._trained.preprocessing, self._batch_size
        if not preprocessing.variable_length:
            for x in self._batches(dataset, size):
                yield self._forward(preprocessing.inputs(x), size)
            return
        for some in self._batches(dataset, size * _BATCHES_SORTED):
            batches = list(texts.by_width(some.tolist(), preprocessing, size))
            outputs = np.concatenate([self._forward(x, rows) for _, x, rows in batches])
            yield outputs[np.concatenate([places for places, *_ in batches]).argsort()]

    def _forward(self, x: NDArray[Any], size: int) -> NDArray[np.float64]:
        pads = self._trained.config.train.pad_batches or self._is_ready  # To compile once.
        padded = x[np.arange(size) % len(x)] if pads else x
        return to_numpy(_outputs(self.model, padded)).astype(np.float64)[: len(x)]

    def _answers(self, inputs: Unlabelled) -> Iterator[dict[str, Any]]:
        preprocessing = self._trained.preprocessing
        origins = zip(*inputs.origins.values(), strict=True)
        if isinstance(task := task_of(preprocessing), SequenceTask):
            for answer in task.predictions(self.model, inputs.dataset, self._batch_size):
                yield dict(zip(inputs.origins, next(origins), strict=True)) | {"prediction": answer}
            return
        for outputs in self._output_blocks(inputs.dataset):
            answers = task.answers(outputs)
            for row, answer in zip(outputs, answers, strict=True):
                origin = dict(zip(inputs.origins, next(origins), strict=True))
                if not (row < np.inf).all() or row.max() == -np.inf:
                    raise InputError(
                        f"The model's output is not finite for {origin}. Check its values."
                    )
                yield origin | answer


def _with_notes_logged(inputs: list[Unlabelled]) -> list[Unlabelled]:
    for note in (note for each in inputs for note in each.notes):
        logger.info(note)
    return inputs


@jax.jit
def _outputs(model: Module, inputs: jax.Array) -> Any:
    return model(inputs)


def load(
    folder: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    trust_code: bool = False,
    allow_code: bool = True,
) -> Predictor:
    """Read a finished run that predicts, such as a classifier or a regression, from its folder.

    Args:
        folder: As `burnjax train` wrote it. The training data need not exist any more.
        batch_size: Rows are padded to batches of this size, so that the model compiles once. By
            default it is the run's own. For one row at a time, 1 is fastest.
        trust_code: Whether to run the Python code that the run names as its model. Without this,
            such a run is refused.
        allow_code: False is the command's `--no-code`, which overrules `trust_code`.
    """
    if batch_size is not None:
        integer("load", "batch_size", batch_size, minimum=1)
    with plugins.command_scope(allows_code=allow_code, trust_code=trust_code):
        return Predictor(load_supervised(Path(folder)), batch_size)


def load_supervised(folder: Path, overrides: Sequence[str] = ()) -> Trained:
    trained = load_run(folder, overrides)
    if not (task := task_of(trained.preprocessing)).has_targets and not isinstance(
        task, SequenceTask
    ):
        advice = "burnjax generate" if trained.preprocessing.tokenizer else "store.load, in Python"
        raise InputError(f"{folder} is neither a classifier nor a regression. Use {advice}.")
    return trained


def records_for_files(trained: Trained, paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """Read all the files, and then yield a record for each of their items."""
    predictor = Predictor(trained)
    inputs = _with_notes_logged(predictor._read(paths))
    most = max(len(each.dataset) for each in inputs)
    predictor._batch_size = max(min(predictor._batch_size, most), 1)
    return predictor._records(inputs)
