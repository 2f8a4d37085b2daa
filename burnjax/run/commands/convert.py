"""`burnjax inspect` and `burnjax convert`."""

from pathlib import Path

from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.core.records import Precision, in_precision
from burnjax.store._internal import read_file, selected, under, writer_for


def inspect(path: Path) -> str:
    """Return a line for each tensor, and one of totals."""
    tensors, layout, *_ = read_file(path)
    names = [name if name.isprintable() else repr(name) for name in tensors]
    width = max(map(len, names), default=0)
    lines = [
        f"{name:{width}}  {array.dtype.name:8}  {list(array.shape)}"
        for name, array in zip(names, tensors.values(), strict=True)
    ]
    values, size = (sum(getattr(x, each) for x in tensors.values()) for each in ("size", "nbytes"))
    totals = f"{len(tensors):,} tensors, {values:,} values, {size:,} bytes"
    return "\n".join([*lines, f"{totals}; layout: {layout or 'not stated'}"])


def convert(source: Path, target: Path, precision: Precision, top_level_key: str | None) -> None:
    """Change the format. Names and layouts stay, since only a model can say how to change them."""
    write = writer_for(target)
    tensors, layout, *_, constants = read_file(source)
    try:
        tensors = selected(tensors, top_level_key, ())
        constants = under(constants, top_level_key)
        tensors = {name: in_precision(name, array, precision) for name, array in tensors.items()}
    except ValueError as error:
        raise InputError(f"Cannot convert {source}: {error}") from None
    if not tensors:
        raise InputError(f"{source} holds no tensors, so there is nothing to convert.")
    if target.exists() and target.samefile(source):
        raise InputError(f"{target} is the file to convert. Give the result another name.")
    try:
        write(target, tensors, layout, constants)
    except TypeError as error:  # The format lacks a dtype.
        raise InputError(f"Cannot convert {source}: {error}") from None
    if target.suffix.lower() == ".bpk" and layout != "burn":
        logger.warning(
            f"{target} keeps the layout of {source} ({layout or 'not stated'}), but Burn expects "
            "its own. For Burn, store.load the file into a model, and store.save that."
        )
