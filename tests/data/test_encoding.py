import io
from pathlib import Path

import pytest

from burnjax import InputError
from burnjax._utils.encoding import checked_encoding

TEXT = "😊 = 1\n# café\n"


def decoded(content, named=None):
    return content.decode(checked_encoding(io.BytesIO(content), Path("a"), named, "Advice."))


@pytest.mark.parametrize("named", [None, "cp1252"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding_and_is_dropped(encoding, named):
    assert decoded(f"\ufeff{TEXT}".encode(encoding), named) == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("é", "cp1252"), ("Рим", "cp1251"), ("東京", "shift_jis"), ("Zürich", "mac_roman")],
)
def test_a_legacy_encoding_is_named_and_never_guessed(text, encoding):
    with pytest.raises(InputError, match=r"a: line 1 is not UTF-8 text\. Advice"):
        decoded(text.encode(encoding))
    assert decoded(text.encode(encoding), encoding) == decoded(text.encode(), encoding) == text


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("Рим", "utf-16-le", "utf-16-le"),
        ("Рим", "utf-8", "utf-16-le"),
        ("東京", "iso2022_jp", "iso2022_jp"),
        ("café \0 \x1b$", "utf-8", "cp1252"),
    ],
)
def test_a_file_that_passes_for_utf_8_is_read_as_what_it_is(text, encoding, named):
    assert decoded(f"{text},1".encode(encoding), named) == f"{text},1"


@pytest.mark.parametrize(
    ("content", "named", "message"),
    [
        (b"\r\n# caf\xe9", None, "line 2 is not UTF-8"),
        (b"\r\r# caf\xe9", None, "line 3 is not UTF-8"),
        ("é\n".encode() * 2**19 + b"\xe9", None, "line 524,289 is not UTF-8"),
        (b"\xe9\n\x81", "cp1252", "line 2 is not CP1252"),
        (TEXT.encode("utf-16")[:-1], None, "line 2 is not UTF-16"),
    ],
    ids=range(5),
)
def test_invalid_bytes_are_named_by_line(content, named, message):
    with pytest.raises(InputError, match=message):
        decoded(content, named)
