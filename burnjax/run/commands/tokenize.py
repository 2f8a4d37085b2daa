"""`burnjax tokenize`."""

from collections.abc import Sequence
from pathlib import Path

import rich.console
import rich.progress

from burnjax import data
from burnjax._utils.encoding import known_encoding
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data._internal import Documents, metadata_path, write_tokens


def tokenize(
    inputs: Sequence[Path], out: Path, tokenizer: str, column: str, encoding: str | None
) -> None:
    if out.suffix != ".bin":
        raise InputError(f"--out is {out}, but expected a name that ends in .bin.")
    if out.exists() and not metadata_path(out).exists():
        raise InputError(f"{out} is not from burnjax tokenize, and would be lost. Choose another.")
    documents = Documents(inputs, out, column, encoding and known_encoding(encoding))
    chosen = data.ByteTokenizer() if tokenizer == "byte" else data.load_tokenizer(tokenizer)
    out.parent.mkdir(parents=True, exist_ok=True)
    console = rich.console.Console(stderr=True)
    columns = *rich.progress.Progress.get_default_columns(), rich.progress.TransferSpeedColumn()
    with rich.progress.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("Tokenizing", total=documents.size)
        count = write_tokens(out, documents.tokens(chosen, lambda x: bar.advance(task, x)), chosen)
    for note in documents.notes:
        logger.info(note)
    logger.info(f"Wrote {count:,} tokens of {chosen.vocab_size:,} kinds to {out}.")
