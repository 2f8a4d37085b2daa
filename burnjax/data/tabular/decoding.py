"""From the bytes of a table, gzipped or not, to UTF-8."""

import gzip
import zlib
from pathlib import Path

from burnjax._utils import encoding as encodings
from burnjax.core import InputError
from burnjax.data.tabular.options import FileOptions


def read_utf8(path: Path, options: FileOptions) -> tuple[bytes, list[str]]:
    """Return the text down to `last_row`, and a note if its encoding is a fallback."""
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a cut or damaged gzip ({error}). Copy it again.") from None
    encoding, notes = _choose_encoding(path, content, options)
    if encoding != encodings.UTF_8 or not content.isascii():
        content = content.decode(encoding, "burnjax.mark").encode(errors="surrogatepass")
    content = _down_to(content, options.last_row)
    if (at := content.find(encodings.UNDECODABLE.encode(errors="surrogatepass"))) >= 0:
        raise InputError(
            f"{path}: row {line_at(content, at)} is not {encoding.removesuffix('-sig')} text. Save "
            'the file as UTF-8, or set data.encoding, as in "cp1252" or "shift_jis".'
        )
    return content, notes


def line_at(content: bytes, position: int) -> int:
    return len(content[: position + 1].splitlines())


def _down_to(content: bytes, last_row: int | None) -> bytes:
    return b"".join(content.splitlines(keepends=True)[:last_row]) if last_row else content


def _choose_encoding(path: Path, content: bytes, options: FileOptions) -> tuple[str, list[str]]:
    if declared := encodings.bom_encoding(start := content[:1024]):
        return declared, []
    # UTF-16 and ISO 2022, with their zeros and escapes, would pass for UTF-8.
    if options.encoding and (b"\0" in start or b"\x1b" in start):
        return options.encoding, []
    if b"\0" in start[:16]:
        raise InputError(
            f"{path} starts with {start[:8]!r}, but expected a table. If it is UTF-16 without a "
            'byte-order mark, set data.encoding = "utf-16-le" or "utf-16-be".'
        )
    detected = encodings.detect_encoding([_down_to(content, options.last_row)])
    fallback = options.encoding or detected
    if detected == encodings.UTF_8 or fallback is None:
        return encodings.UTF_8, []
    # Any valid UTF-8 suggests a mixed file or an Asian encoding, and reading will name the row.
    # U+FFFD does not: an earlier bad conversion leaves it in files of any encoding.
    if not options.encoding and encodings.utf8_share([content], ignored="\ufffd"):
        return encodings.UTF_8, []
    return fallback, [f"Read as {fallback}, because it is not UTF-8. data.encoding names another."]
