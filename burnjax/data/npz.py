"""NumPy's .npz and .npy files. Nothing in them is ever unpickled."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.core.dtypes import describe
from burnjax.core.errors import suggest
from burnjax.data.datasets import SPLIT_NAMES, ArrayDataset, Splits

_DEFAULT_NAMES = {"inputs": ("x", "inputs", "images"), "targets": ("y", "targets", "labels")}

NamedArrays = Mapping[str, NDArray[Any]]


def load_npz(
    path: str | PathLike[str], *, inputs: str | None = None, targets: str | None = None
) -> Splits[ArrayDataset]:
    """Read inputs and targets from an `.npz` file, with the shapes and dtypes that they have.

    An array's name may carry a split, as in `x_train` or `val_images`. Nothing is unpickled.

    Args:
        path: The file.
        inputs: The name of the `[rows, ...]` inputs. By default `x`, `inputs` or `images`.
        targets: The name of the `[rows, ...]` targets. By default `y`, `targets` or `labels`.

    Returns:
        Splits of `(input, target)` items. String targets become int32 indices into `classes`,
        which are the training set's strings, sorted.
    """
    with _opened(Path(path)) as arrays:
        x_names = _find(path, arrays, "inputs", inputs)
        y_names = _find(path, arrays, "targets", targets)
        if x_names.keys() != y_names.keys() or "train" not in x_names:
            raise InputError(
                f"{path} holds the inputs {list(x_names.values())} and the targets "
                f"{list(y_names.values())}, but expected both for training and for each other "
                "split. Add the missing arrays."
            )
        xs = _read_splits(path, arrays, x_names, kinds="biuf")
        ys = _read_splits(path, arrays, y_names, kinds="biufSU")
        unused = [name for name in arrays if name not in (*x_names.values(), *y_names.values())]
    is_text = ys["train"].dtype.kind == "U"
    classes = tuple(np.unique(ys["train"]).tolist()) if is_text else ()
    sets = {}
    for split, x in xs.items():
        y, y_name = ys[split], y_names[split]
        if len(x) != len(y):
            raise InputError(
                f"{path} has {len(x):,} rows in {x_names[split]}, but {len(y):,} in {y_name}. "
                "Expected one target for each input, with the rows in the first dim."
            )
        sets[split] = ArrayDataset(
            x, _numbered(f"{y_name} in {path}", y, classes) if is_text else y
        )
    notes = (f"Arrays not used: {', '.join(unused)}.",) if unused else ()
    return Splits(sets["train"], sets.get("valid"), sets.get("test"), classes, notes)


def load_npz_inputs(path: str | PathLike[str], *, inputs: str | None = None) -> NDArray[Any]:
    """Read `[rows, ...]` inputs alone: a file's only array, or the one that `load_npz` finds."""
    with _opened(Path(path)) as arrays:
        names = list(arrays if len(arrays) == 1 else _find(path, arrays, "inputs", inputs).values())
        if len(names) > 1:
            raise InputError(
                f"{path} holds the inputs {names}, but expected one array of them. Save it alone, "
                "with np.save."
            )
        return _read(path, arrays, names[0], kinds="biuf")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[NamedArrays]:
    try:
        with path.open("rb") as file:
            if not file.peek(6).startswith((b"PK", b"\x93NUMPY")):
                raise InputError(f"{path} is not a NumPy file. Write it with np.savez or np.save.")
            loaded = np.load(file, allow_pickle=False)
            yield {"array": loaded} if isinstance(loaded, np.ndarray) else loaded
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # A damaged file fails in zipfile, zlib or NumPy, in many ways.
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds an array of Python objects, which only unpickling could read. Save "
                "rows of one shape, as numbers: np.asarray(rows, np.float32), for example."
            ) from None
        raise InputError(
            f"{path} is truncated, damaged or too large ({error}). Copy or save it again."
        ) from None


def _find(path: object, arrays: NamedArrays, role: str, given: str | None) -> dict[str, str]:
    """Return the name of each split's array."""
    stems = [given] if given else _DEFAULT_NAMES[role]
    splits = dict.fromkeys(stems, "train")
    for word, split in SPLIT_NAMES.items():
        splits |= {name: split for stem in stems for name in (f"{stem}_{word}", f"{word}_{stem}")}
    found: dict[str, str] = {}
    for name in arrays:
        spelling = name if given else name.lower()
        if spelling in splits and (first := found.setdefault(splits[spelling], name)) != name:
            raise InputError(
                f"{path} holds both {first} and {name}, and either could be the {role}. Name one "
                f"with the option {role}."
            )
    if not found:
        raise InputError(
            f"{path} has no array of {role} named {' or '.join(stems)}. "
            f"Name it with the option {role}. {suggest(given or '', arrays)}"
        )
    return found


def _read_splits(
    path: object, arrays: NamedArrays, names: dict[str, str], kinds: str
) -> NamedArrays:
    splits = {split: _read(path, arrays, name, kinds) for split, name in names.items()}
    train = splits["train"]
    for split, array in splits.items():
        is_text, train_is_text = array.dtype.kind == "U", train.dtype.kind == "U"
        if array.shape[1:] != train.shape[1:] or is_text != train_is_text:
            raise InputError(
                f"{path} holds {names['train']} as {describe(train)} and {names[split]} as "
                f"{describe(array)}, but expected rows of one shape and kind."
            )
    return splits


def _read(path: object, arrays: NamedArrays, name: str, kinds: str) -> NDArray[Any]:
    array = np.asarray(arrays[name])
    if array.dtype.kind not in kinds or array.ndim == 0 or array.size == 0:
        raise InputError(
            f"{path} holds {name} as {describe(array)}, but expected one or more rows of real "
            "numbers."
        )
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        place = np.unravel_index(finite.argmin(), array.shape)
        raise InputError(
            f"{path} holds {array[place]} at {name}{list(map(int, place))}, but expected finite "
            "numbers. Fill or drop such rows."
        )
    if array.dtype.kind == "S":
        return np.strings.decode(array, "utf-8", "backslashreplace")
    return array.astype(array.dtype.newbyteorder("="), copy=False)  # JAX takes no other order.


def _numbered(what: str, names: NDArray[Any], classes: Sequence[str]) -> NDArray[np.int32]:
    if (unknown := names[~np.isin(names, classes)]).size:
        raise InputError(
            f"{what} holds the class {unknown.item(0)!r}, which the training targets lack. "
            f"{suggest(unknown[0], classes)}"
        )
    return np.searchsorted(classes, names).astype(np.int32)
