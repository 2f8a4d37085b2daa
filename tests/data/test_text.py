import codecs
import json
import tracemalloc

import numpy as np
import pytest

from burnjax import InputError, data
from burnjax.data.text import files as text_files
from burnjax.data.text.corpus import encode_chunks
from burnjax.data.text.hub_tokenizers import TOKENIZER_NAMES, make_tokenizer
from burnjax.data.text.tokenizers import PretrainedTokenizer
from tests.helpers import assert_trees_equal

TEXT = "„Spaß“, said the café’s cat.\nIt cost €5 — naïve!\n\n" * 3  # noqa: RUF001


def tokens_of(path, **options):
    return data.load_text(path, 4, valid_fraction=0, **options).train.tokens.tolist()


def trained(style, folder):
    """A small tokenizer of the library, with settings that would spoil a corpus."""
    tokenizers = pytest.importorskip("tokenizers", reason="Needs burnjax[tokenizers].")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", dropout=0.5))
    if style == "bytes":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:  # It marks the start of any text, and merges across spaces and lines.
        tokenizer.normalizer = tokenizers.normalizers.Prepend("_")
        tokenizer.decoder = tokenizers.decoders.Fuse()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator([TEXT, "=" * 8], trainer)
    tokenizer.enable_truncation(5)
    tokenizer.save(str(folder / "tokenizer.json"))
    return data.load_tokenizer(folder)


@pytest.fixture(params=["byte", "character", "word", "bytes", "unsplit"])
def tokenizer(request, tmp_path):
    own = {
        "byte": data.ByteTokenizer(),
        "character": data.CharacterTokenizer(TEXT),
        "word": data.WordTokenizer.fit([TEXT]),
    }
    return own.get(request.param) or trained(request.param, tmp_path)


def test_a_tokenizer_survives_json_and_never_gives_its_pad_token(tokenizer):
    text = TEXT + "\0 世 <unk>"
    tokens = tokenizer.encode(text)
    assert_trees_equal(data.Tokenizer.from_json(tokenizer.to_json()).encode(text), tokens)
    assert tokens.dtype == np.int32
    assert tokens.max() < tokenizer.vocab_size
    assert tokenizer.pad_token not in tokens
    assert (tokenizer.count_unknown(tokens) > 0) == (tokenizer.kind != "byte")
    rows = tokenizer.encode_padded(["", "cat", text * 2], 6)
    assert rows[0].tolist() == [tokenizer.pad_token] * 6
    assert rows[2].tolist() == tokenizer.encode(text * 2)[:6].tolist()
    assert rows.max() < tokenizer.padded_vocab_size
    assert "cat" in tokenizer.decode(rows[1])
    with pytest.raises(IndexError, match="token -1"):
        tokenizer.decode([-1])


@pytest.mark.parametrize("size", [701, 3000])
def test_chunks_give_the_tokens_of_the_whole(tokenizer, size):
    parts = np.random.default_rng(0).choice([*TEXT.split(" "), " ", "  ", "\n"], 3000)
    text = "".join([*parts[:1500], "=" * 7001, " " * 2500, *parts[1500:]])
    pieces = list(
        encode_chunks(tokenizer, (text[at : at + size] for at in range(0, len(text), size)))
    )
    assert len(pieces) > 2
    assert_trees_equal(np.concatenate(pieces), tokenizer.encode(text))


def test_a_library_of_another_major_version_is_explained(tmp_path, monkeypatch):
    trained("bytes", tmp_path)
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    with pytest.raises(InputError, match="expected a version before 1"):
        data.load_tokenizer(tmp_path)


def test_bytes_and_characters_decode_to_their_text():
    for tokenizer in (data.ByteTokenizer(), data.CharacterTokenizer(TEXT)):
        assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_words_are_lower_cased_ranked_and_capped():
    tokenizer = data.WordTokenizer.fit(["The cat, the DOG,", "the cat yak"], max_vocab_size=5)
    assert json.loads(tokenizer.to_json()) == {"kind": "word", "words": ["the", ",", "cat"]}
    assert tokenizer.encode_padded(["Cat, dog THE"], 5).tolist() == [[4, 3, 1, 2, 0]]


def test_a_name_fits_a_built_in_tokenizer_and_anything_else_is_a_path():
    made = {name: make_tokenizer(name, ["a b", "b c"]) for name in TOKENIZER_NAMES}
    assert [each.kind for each in made.values()] == list(made)
    assert (made["word"].words, made["character"].characters) == (("b",), " abc")
    with pytest.raises(InputError, match="'words', but expected 'word', 'byte', 'character', or"):
        make_tokenizer("words", [])


def test_windows_tile_the_text_and_the_tail_decides_no_vocabulary(tmp_path):
    (tmp_path / "a").write_text("abcdefghijkl" + "abXY")
    corpus = data.load_text(tmp_path / "a", 3, tokenizer="character", valid_fraction=0.25)
    assert [corpus.tokenizer.decode(window) for window in corpus.train] == ["abcd", "defg", "ghij"]
    assert_trees_equal(list(data.DataLoader(corpus.valid, 2)), [np.int32([[1, 2, 0, 0]])])
    assert corpus.notes == ("Tokens outside the vocabulary: 2 of 16.",)
    assert isinstance(corpus.train.tokens, np.memmap)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "utf-16-be", "utf-32"],
)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, monkeypatch, content):
    monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", 7)
    (tmp_path / "a.txt").write_bytes(content)
    assert tokens_of(tmp_path / "a.txt") == list(TEXT.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["é", "½ ¼ ±§¶ €€€", "Spaß“" + "a" * 2**20 + "é é", "a" * (2**20 - 1) + "€", "€€ " * 2**18],
    ids=["one letter", "symbols", "valid UTF-8 by chance", "late", "long"],
)
def test_the_named_encoding_is_only_for_a_file_that_is_not_unicode(tmp_path, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    files = text_files.TextFiles.find(tmp_path / "a", "cp1252")
    assert list(files.encodings.values()) == [encoding]
    assert "".join(files).split("a") == text.split("a")
    assert len(files.notes) == (encoding == "cp1252")


def test_a_large_file_is_streamed(tmp_path):
    (tmp_path / "a").write_bytes(b"plain text\n" * 2**21 + b"caf\xe9")
    tracemalloc.start()
    count = sum(map(len, text_files.TextFiles.find(tmp_path / "a", "cp1252")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == (tmp_path / "a").stat().st_size
    assert peak < count / 3


def test_a_folder_is_its_text_files_in_order_each_once(tmp_path):
    files = {
        "b": b"tw\xf6\n",
        "a.txt": b"one",
        "a.z": b"",
        "c.dat": b"\0\1",
        ".d": b"no",
        "e": b"3",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link").symlink_to("b")
    assert bytes(tokens_of(tmp_path, encoding="cp1252")).decode() == "one\ntwö\n3"
    skipped, legacy = data.load_text(tmp_path, 2, encoding="cp1252").notes
    assert "(3): " in skipped
    assert legacy == f"Not UTF-8, so read as cp1252 (1): {tmp_path / 'b'}"


def write_documents(folder, *texts):
    folder.mkdir()
    for number, text in enumerate(texts):
        (folder / f"{number}.txt").write_text(text)
    return folder


@pytest.mark.parametrize("end", ["<|endoftext|>", "[STOP]"])
def test_the_end_of_text_token_stands_between_documents(tmp_path, end):
    tokenizers = pytest.importorskip("tokenizers", reason="Needs burnjax[tokenizers].")
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({end: 0, "a": 1, "b": 2}, end))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    library.add_special_tokens([end])
    options = {"eos_token": end} if end == "[STOP]" else {}  # The other is known by its name.
    tokenizer = PretrainedTokenizer(json.loads(library.to_str()), None, options)
    folder = write_documents(tmp_path / "docs", "", "a a", f"b{end}", "", "a b a b a\n")
    corpus = data.load_text(folder, 4, tokenizer=tokenizer, valid_fraction=0)
    assert corpus.train.tokens.tolist() == [1, 1, 0, 2, 0, 1, 2, 1, 2, 1]
    assert corpus.notes == ()
    assert tokens_of(folder / "4.txt", tokenizer=tokenizer) == [1, 2, 1, 2, 1]


def test_a_copy_of_a_training_document_is_not_held_out(tmp_path):
    folder = write_documents(tmp_path / "docs", "aaaa\n", "bbbb\n", "cccc\n", "bbbb\n")
    corpus = data.load_text(folder, 2, valid_fraction=0.25)
    assert bytes(corpus.train.tokens) == b"bbbb\nbbbb\naaaa\n"
    assert bytes(corpus.valid.tokens) == b"cccc\n"


CHAT = {"messages": [{"role": "user", "content": "Hi " * 100_000}]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{json.dumps(CHAT)}\n" * 2, 'data.kind = "chat"'),
        (json.dumps([CHAT], indent=2), 'data.kind = "chat"'),
        (json.dumps(CHAT["messages"]), 'data.kind = "chat"'),
        ('\ufeff\n{"prompt": "a", "completion": "b"}', 'data.kind = "chat"'),
        ('{"id": 1, "text": "a"}\n{"id": 2, "text": "b"}', "burnjax tokenize"),
    ],
    ids=["lines", "array", "turns", "completion", "documents"],
)
def test_records_in_json_are_not_learned_as_text(tmp_path, text, message):
    folder = write_documents(tmp_path / "docs", "plain text", "")
    (folder / "1.txt").write_text(text, "utf-8")
    for path in (folder, folder / "1.txt"):
        with pytest.raises(InputError, match=message):
            data.load_text(path, 4)


def test_a_code_fence_hides_a_chat_only_in_prose(tmp_path):
    text = '```jsonl\n{"prompt": "a", "completion": "b"}\n```\n'
    for name in ("chats.jsonl", "guide.md"):
        (tmp_path / name).write_text(text)
    assert bytes(tokens_of(tmp_path / "guide.md")).decode() == text
    with pytest.raises(InputError, match="holds chats"):
        tokens_of(tmp_path / "chats.jsonl")


@pytest.mark.parametrize(
    "text", ['{"level": 1, "messages": ["disk full"]}', "{messages} are sent", '[1] "text": a']
)
def test_other_text_with_braces_is(tmp_path, text):
    assert bytes(tokens_of(write_documents(tmp_path / "docs", text))).decode() == text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "too short: it has 0 tokens"),
        (b"123456789", {"tokenizer": "character"}, "has 9 tokens, but training needs 5"),
        (b"\x1f\x8b\x08\0" * 9, {}, "binary"),
        (TEXT.encode() + b"caf\xe9", {}, "line 10 is not"),
        (TEXT.encode("utf-16")[:-1], {}, "line 9 is not UTF-16"),
        (TEXT.encode("cp1252"), {}, "line 1 is not UTF-8.*cp1252"),
        (b"text", {"encoding": "western"}, "'western' is unknown"),
        (None, {}, "no file or folder"),
        (TEXT.encode("utf-8-sig")[:3] + TEXT.encode("cp1252"), {}, "line 1 is not UTF-8"),
        (b"one\ntwo \x81", {}, "line 2 is not UTF-8"),
        (b"text" * 2**19 + b"\0", {}, "binary"),
        (b"text", {"tokenizer": "word"}, "expected 'byte', 'character', or the path"),
        (b"text", {"tokenizer": "char"}, "'character'"),
        (b"text", {"tokenizer": __file__}, "as a tokenizer.json"),
    ],
    ids=range(14),
)
def test_bad_text_is_refused(tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=message):
        data.load_text(tmp_path / "a", 4, **options)


def test_each_character_is_a_word_in_scripts_without_spaces():
    fitted = data.WordTokenizer.fit(["好电影 ok", "電車です"])
    tokenizer = data.Tokenizer.from_json(fitted.to_json())
    assert tokenizer.decode(tokenizer.encode("电影好OKです")) == "电 影 好 ok で す"
    assert data.WordTokenizer(["电影"]).encode("电影").tolist() == [2]
