from pathlib import Path

import pytest

from burnjax import InputError
from burnjax._utils.encoding import decode_unicode, detect_encoding

TEXT = "😊 = 1\n# café\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding_and_is_dropped(encoding):
    assert decode_unicode(f"\ufeff{TEXT}".encode(encoding), Path("a")) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n# caf\xe9", "a is not UTF-8 text, at line 2"),
        (TEXT.encode("utf-16")[:-1], "a is not UTF-16 text, at line 2"),
    ],
)
def test_bytes_that_are_not_unicode_are_named_by_line(content, message):
    with pytest.raises(InputError, match=message):
        decode_unicode(content, Path("a"))


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ([], "UTF-8"),
        ([b"caf\xc3", b"\xa9"], "UTF-8"),
        ([b"caf\xc3", b"e", b"\xa9"], "Windows-1252"),
        ([b"charset=cp1252 \xc3\xa9"], "UTF-8"),
        ([b"\x81"], None),
    ],
)
def test_blocks_are_judged_as_one_file(blocks, expected):
    assert detect_encoding(blocks) == expected
