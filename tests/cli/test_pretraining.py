import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from burnjax import data, models, store
from tests.helpers import assert_trees_close

TEXTS = ["abc é " * 20, "", "007", "abc\n"]
CONFIG = """
data = {kind = "tokens", path = "tokens.bin", length = 8}
model = {kind = "qwen3", d_model = 8, d_ff = 8, n_heads = 2, n_layers = 1}
optimizer = {kind = "sgd", lr = 0.1}
train = {batch_size = 4}
"""


def tokenized(run, *inputs):
    run("tokenize --tokenizer byte --out tokens.bin", inputs)
    return Path("tokens.bin").read_bytes().decode()


def test_texts_and_tables_give_the_same_tokens(run):
    Path("texts").mkdir()
    for number, text in enumerate(TEXTS):
        Path(f"texts/{number}.txt").write_text(text, "utf-16" if number else "utf-8")
    lines = "".join(json.dumps({"id": 1, "Text": text}) + "\n" for text in TEXTS)
    Path("a.jsonl").write_text(lines)
    Path("a.txt").write_text(lines.replace("Text", "text"))
    pyarrow.parquet.write_table(pa.table({"body": TEXTS}), "a.parquet")
    for inputs in ["texts"], ["a.jsonl"], ["a.txt"], ["a.parquet", "--column=body"]:
        assert tokenized(run, *inputs) == f"{TEXTS[0]}\n007\nabc\n"
    assert data.load_tokens("tokens.bin", 4).tokenizer.kind == "byte"
    for _ in range(2):  # Its own output is no input.
        run("tokenize texts --tokenizer byte --out texts/all.bin")
        assert Path("texts/all.bin").read_bytes() == Path("tokens.bin").read_bytes()


def test_each_document_ends_with_the_end_of_text_token(run):
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "z": 70000}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "z"}
    settings = {"model": model, "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    Path("tokenizer.json").write_text(json.dumps(settings))
    Path("a.csv").write_text("text,id\na b,1\nz,2\n")
    run("tokenize a.csv --tokenizer tokenizer.json --out out/a.bin")
    assert np.fromfile("out/a.bin", "<u4").tolist() == [1, 2, 0, 70000, 0]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('{"text": "a"}\n{"text": 5}', "", "row 2 has 5 as 'text'"),
        ('{"body": "a"}', "", "--column"),
        ('{"text": ""}', "", "no text"),
        ('{"text": "a"}', "--out a.txt", "ends in .bin"),
        ('{"text": "a"}', "--out model.bin", "would be lost"),
        ('{"text": "a"}', "--encoding klingon", "unknown"),
    ],
)
def test_bad_input_is_explained_and_loses_nothing(run, content, flags, message):
    Path("a.jsonl").write_text(content)
    Path("model.bin").write_text("weights")
    assert message in run("tokenize a.jsonl --tokenizer byte --out a.bin", flags, status=2).err
    assert sorted(x.name for x in Path().iterdir()) == ["a.jsonl", "model.bin"]
    assert Path("model.bin").read_text() == "weights"


@pytest.fixture
def config(run):
    Path("a.txt").write_text(TEXTS[0])
    tokenized(run, "a.txt")
    Path("run.toml").write_text(CONFIG)


@pytest.mark.slow
def test_a_run_pretrains_on_a_mesh_resumes_on_another_and_gets_its_model_out(run, config):
    longer = "--set train.epochs=2 --set schedule.kind=constant"
    run("train run.toml --out one", longer)
    run("train run.toml --out run --set schedule.kind=constant --set train.mesh={fsdp=2,tensor=2}")
    said = run("train run.toml --out run --resume --set train.mesh.data=2", longer).err
    assert "Resuming after step 4" in said
    assert "tokens/s" in said
    assert_trees_close(*(store.read(f"{x}/model.safetensors") for x in ("run", "one")))
    assert run("generate run --prompt abc --tokens 2").out.startswith("abc")
    assert json.loads(run("evaluate run --data tokens.bin").out)["rows"] == 17
    run("export run --format hub")
    sharded = models.from_pretrained("run", mesh={"tensor": 2})
    assert_trees_close(sharded.params(), models.from_pretrained("run/hub").params(), 0)
    assert len(sharded.devices()) == 2


def test_other_tokens_are_refused(run, config):
    path = Path("tokens.bin")
    path.write_bytes(path.read_bytes()[:-1])
    assert "was written with" in run("train run.toml", status=2).err
    Path("tokens.bin.json").unlink()
    said = run("train run.toml --set data.dtype=uint8 --set data.vocab_size=100", status=2).err
    assert "tokens.bin has the token 195 at offset 4" in said


def test_a_run_that_cannot_fit_names_the_keys_that_would_help(run, config):
    huge = "--set model.d_model=1000000 --set train.mesh.fsdp=2 --out run"
    assert "train.mesh" in run("train run.toml", huge, status=2).err
    assert not Path("run").exists()
