"""Turning bytes into text, for tables, corpora and configs alike."""

import codecs
import functools
import gzip
import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom

from burnjax.core import InputError

BinaryFile = io.BufferedReader | gzip.GzipFile

UTF_8, WINDOWS_1252 = "UTF-8", "Windows-1252"
UNDECODABLE = "\udcff"  # A lone surrogate, which no valid text holds.

# From the library's names to those in messages, which Python's codecs know too.
_WITH_BOM = {"utf_8": "UTF-8-sig", "utf_16": "UTF-16", "utf_32": "UTF-32"}
_WITHOUT_BOM = {"utf_8": UTF_8, "cp1252": WINDOWS_1252}  # In order of preference.
_BLOCK_BYTES, _SAMPLE_BYTES = 2**20, 2**16
_ASCII_RUN = re.compile(rb"[\0-\x7f]+")

codecs.register_error("burnjax.mark", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def read_blocks(file: BinaryFile) -> Iterator[bytes]:
    """Yield the whole file, from its start."""
    file.seek(0)
    return iter(functools.partial(file.read, _BLOCK_BYTES), b"")


def bom_encoding(start: bytes) -> str | None:
    """Return the encoding that a byte-order mark at the start of a file declares."""
    return _WITH_BOM.get(identify_sig_or_bom(start)[0] or "")


def detect_encoding(blocks: Iterable[bytes]) -> str | None:
    """Return `UTF_8` or else `WINDOWS_1252`, whichever decodes the bytes, or None."""
    # The library's statistics are off: they would reject a short file, or one full of symbols.
    matches = charset_normalizer.from_bytes(
        _sample(blocks), cp_isolation=list(_WITHOUT_BOM), threshold=math.inf, chunk_size=8
    )
    found = {match.encoding for match in matches}
    return next((name for codec, name in _WITHOUT_BOM.items() if codec in found), None)


def _sample(blocks: Iterable[bytes]) -> bytes:
    """Keep the non-ASCII bytes, since they alone tell the encoding, however late they come."""
    sample = bytearray(b" ")
    for block in blocks:
        if not (block.isascii() and sample.endswith(b" ")):
            sample += _ASCII_RUN.sub(b" ", block)
        if len(sample) > _SAMPLE_BYTES:
            return bytes(sample.rpartition(b" ")[0])  # The block may end inside a character.
    return bytes(sample.strip())


def utf8_share(blocks: Iterable[bytes], ignored: str = "") -> float:
    """Return the share of non-ASCII characters that are valid UTF-8, which shows a mixed file."""
    valid = total = 0
    for text in codecs.iterdecode(blocks, UTF_8, "surrogateescape"):
        others = len(text.encode("ascii", "ignore")) + sum(map(text.count, ignored))
        valid += len(text.encode(errors="ignore").decode()) - others
        total += len(text) - others
    return valid / max(total, 1)


def open_text(file: BinaryFile, encoding: str, newline: str | None) -> io.TextIOWrapper:
    """Decode as the file is read. Bad bytes become `UNDECODABLE`, so a reader can name the line."""
    return io.TextIOWrapper(file, encoding, "burnjax.mark", newline)


def decode_unicode(content: bytes, path: Path) -> str:
    """Decode a file whose format allows no legacy encoding, such as TOML."""
    encoding = bom_encoding(content) or UTF_8
    text = content.decode(encoding, "burnjax.mark")
    if UNDECODABLE in text:
        line = text.count("\n", 0, text.index(UNDECODABLE)) + 1
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig')} text, at line {line}. Save it as UTF-8."
        )
    return text
