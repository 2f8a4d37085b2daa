"""Text pairs, tagged tokens and speech from a config, with tiny pretrained models in folders."""

import itertools
import json
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers

import burnjax as bj
from burnjax import models
from burnjax.data._internal import PretrainedTokenizer
from burnjax.run.config.data.tagged_tokens import _tokenized
from burnjax.run.config.run_config import RunConfig
from burnjax.run.tasks import task_of
from tests.cli.test_fine_tuning import write_model
from tests.helpers import drawn
from tests.models import whisper
from tests.models.hub import write_pretrained

SENTENCES = [list(x) for x in itertools.product(["good", "bad", "film", "plot"], repeat=3)]
PAIRS = 'data = {kind = "seq2seq", path = "rows.jsonl"}\nmodel.pretrained = "t5"\n'
TAGGED = 'data = {kind = "tagged_tokens", path = "rows.jsonl"}\nmodel.pretrained = "bert"\n'
SPEECH = (
    'data = {kind = "speech", path = "rows.jsonl", language = "de"}\nmodel.pretrained = "asr"\n'
)


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def tags_of(words):
    """An entity is a run of `film` and `plot`."""
    inside = [word in ("film", "plot") for word in words]
    return ["BI"[x] + "-ART" if y else "O" for x, y in itertools.pairwise([False, *inside])]


def pairs():
    sizes = {"d_model": 32, "d_ff": 32, "d_head": 8, "n_heads": 4, "n_layers": 1}
    config = models.T5Config(13, stop_tokens=[3], **sizes)
    folder = write_pretrained("t5", "t5")
    models.save_pretrained(drawn(lambda: config.init(jax.random.key(0)), scale=0.2), folder)
    answers = {False: "bad end", True: "plot end"}
    write_rows({"source": " ".join(x), "target": answers["plot" in x]} for x in SENTENCES)


def tagged():
    sizes = {"d_model": 16, "d_ff": 16, "n_heads": 2, "n_layers": 1, "max_positions": 12}
    config = models.BertConfig(13, pad_token=0, **sizes)
    write_model("bert", drawn(lambda: config.init(jax.random.key(0)), scale=0.2))
    write_rows({"tokens": x, "ner_tags": tags_of(x)} for x in SENTENCES)


def speech():
    whisper.write_whisper("asr")
    for number in range(24):
        hertz = (300, 3000)[number % 2] + 3 * number
        whisper.write_audio(f"{number}.wav", whisper.tone(hertz, rate=22_050), 22_050)
    write_rows({"path": f"{x}.wav", "text": f"{('low', 'high')[x % 2]}\xa0tone"} for x in range(24))


def prepared(text):
    config = RunConfig.from_tables(tomllib.loads(text), "the test")
    return config.data.prepare(config.model.requirements(0))


def first_batch(text):
    data = prepared(text)
    batch = task_of(data.preprocessing).collate(data.splits["train"][:1])
    return {name: x[0].tolist() for name, x in batch.items()}, data.preprocessing


def test_only_a_words_first_token_has_a_label(run):
    tagged()
    write_rows([{"words": ["good", "film:plot", "", "bad"], "tags": [1, 2, 1, 0]}])
    batch, own = first_batch(TAGGED.replace("}", ', tag_names = ["O", "B-A", "I-A"]}'))
    assert own.classes == ("O", "B-A", "I-A")
    assert batch["input_ids"][:8] == [2, 5, 7, 11, 8, 6, 3, 0]
    assert batch["labels"] == [-100, 1, 2, -100, -100, 0, *[-100] * 6]


def test_a_byte_level_tokenizer_keeps_each_words_place():
    pieces = ["a", "b", ",", "\u0120", "\u0120,", "\u0120b"]
    merges = [("\u0120", ","), ("\u0120", "b")]
    own = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: at for at, x in enumerate(pieces)}, merges)
    )
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 7), ("<s>", 6))
    tokens, starts = _tokenized(
        PretrainedTokenizer(json.loads(own.to_str())), ["ab", ",", "ba", "a"]
    )
    assert (tokens.tolist(), starts.tolist()) == ([6, 0, 1, 4, 5, 0, 3, 0, 7], [1, 3, 4, 7])


def test_a_pairs_texts_stay_text_and_its_target_gets_an_end(run):
    pairs()
    Path("rows.csv").write_text("text,summary\nNA,good\n")
    batch, _ = first_batch(PAIRS.replace('jsonl"', 'csv", prefix = "film: "'))
    assert (batch["input_ids"][:5], sum(batch["attention_mask"])) == ([2, 9, 6, 1, 0], 4)
    assert batch["labels"][:4] == [2, 7, 3, -100]


def test_the_labels_of_speech_begin_with_the_prompt(run):
    speech()
    batch, _ = first_batch(SPEECH.replace("}", ", valid_fraction = 0.0}"))
    prompt = [whisper.GERMAN, whisper.TRANSCRIBE, whisper.NO_TIMESTAMPS]
    assert batch["labels"][:7] == [*prompt, 1, 3, whisper.END, -100]
    assert np.shape(batch["input_features"]) == (8, 100)


@pytest.mark.parametrize(
    ("write", "config", "row", "message"),
    [
        (pairs, PAIRS, {"source": "good", "target": " "}, "row 1, column 'target' holds ''"),
        (pairs, PAIRS, {"input": "a", "text": "b", "target": "c"}, "right one in data.source"),
        (pairs, PAIRS, {"source": ["good"], "target": "bad"}, "holds lists"),
        (pairs, PAIRS.replace("pretrained", "kind"), {}, "Set model.pretrained"),
        (
            tagged,
            TAGGED,
            {"tokens": ["good"], "tags": ["O", "B-A"]},
            "row 1 has 1 words and 2 tags",
        ),
        (tagged, TAGGED, {"tokens": "bad " * 11, "tags": "A B"}, "row 1 has 13 tokens"),
        (tagged, TAGGED, {"tokens": "['a', 'b']", "tags": "['O', 'B']"}, "spells a list"),
        (tagged, TAGGED, {"tokens": ["a", None], "tags": ["O", "B"]}, "row 1, column 'tokens'"),
        (speech, SPEECH, {"path": "lost.wav", "text": "a"}, "row 1.*no such file"),
        (speech, SPEECH, {"path": "rows.jsonl", "text": "a"}, "Cannot read .*rows.jsonl as WAV"),
        (speech, SPEECH, {"path": "long.wav", "text": "a"}, "row 1.*longer than the 1 seconds"),
        (speech, SPEECH, {"path": "0.wav", "text": "a " * 13}, "row 1.*model's 16 tokens"),
        (speech, SPEECH.replace(', language = "de"', ""), {"a": 1}, "Set data.language"),
        (speech, SPEECH.replace('"de"', '"fr"'), {"a": 1}, "no language 'fr'"),
    ],
)
def test_a_bad_row_is_named(run, write, config, row, message):
    write(), write_rows([row])
    if row.get("path") == "long.wav":
        whisper.write_audio("long.wav", whisper.tone(300, 1.1))
    with pytest.raises(bj.InputError, match=message):
        prepared(config)


class Killed(Exception):  # noqa: N818
    pass


def trained(run, monkeypatch, config, epochs):
    """Train to `run`, and check that a run that is stopped and resumed ends the same."""
    options = f"train = {{epochs = {epochs}, batch_size = 8, checkpoint_every = 5}}"
    Path("run.toml").write_text(f"{config}optimizer.lr = 0.02\n{options}")
    summary, calls = json.loads(run("train run.toml --out run").out), itertools.count()
    read = bj.data.DataLoader._gather

    def dying(*arguments):
        if next(calls) == 30:
            raise Killed
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(bj.data.DataLoader, "_gather", dying)
        with pytest.raises(Killed):
            run("train run.toml --out again")
    assert list(Path("again/checkpoints").glob("step-*"))
    assert json.loads(run("train run.toml --out again --resume").out) == summary
    assert (
        Path("again/model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()
    )
    scores = json.loads(run("evaluate run").out)
    assert {name: scores[name] for name in summary["valid"]} == pytest.approx(summary["valid"])
    run("export run --format hub")
    return summary["valid"]


@pytest.mark.slow
def test_t5_learns_from_pairs(run, monkeypatch):
    pairs()
    scores = trained(run, monkeypatch, PAIRS, 10)
    assert (scores["exact_match"], scores["rouge_l"]) == (1, 1)
    write_rows([{"id": 7, "source": "plot good bad"}], "new.jsonl")
    printed = run("predict run new.jsonl --keep id --set train.num_beams=3").out
    assert printed.splitlines() == ["input,row,prediction,id", "new.jsonl,1,plot end,7"]
    assert bj.run.load("run").predict(["bad film film"]) == [{"row": 0, "prediction": "bad end"}]
    assert run("generate run/hub --prompt", ["plot good bad"]).out.strip() == "<s> plot end"
    assert "encoder-decoder" in run("export run --format onnx", status=2).err
    assert "burnjax predict" in run("generate run", status=2).err


@pytest.mark.slow
def test_an_encoder_learns_from_tagged_tokens(run, monkeypatch):
    tagged()
    assert trained(run, monkeypatch, TAGGED, 40)["f1"] == 1
    Path("new.csv").write_text("words\nfilm plot good\n")
    assert run("predict run new.csv").out.splitlines()[1] == "new.csv,2,B-ART I-ART O"
    assert bj.run.load("run").predict([["bad", "bad", "plot"]])[0]["prediction"] == [
        "O",
        "O",
        "B-ART",
    ]
    pytest.importorskip("torch", reason="Needs PyTorch. Install burnjax[torch].")
    tagger = pytest.importorskip("transformers").pipeline("token-classification", "run/hub")
    assert [x["entity"] for x in tagger("film plot good")] == ["B-ART", "I-ART"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        pytest.param("model.spec_augment.mask_time_length = 2\n", marks=pytest.mark.release),
        "model.lora = 8\n",
    ],
)
def test_whisper_learns_from_speech(run, monkeypatch, more):
    speech()
    assert trained(run, monkeypatch, SPEECH + more, 40)["wer"] == 0
    whisper.write_audio("new.flac", np.stack([whisper.tone(3020, rate=48_000)] * 2, 1), 48_000)
    assert run("predict run new.flac").out.splitlines()[1] == "new.flac,high tone"
    assert run("transcribe run 0.wav new.flac").out == "0.wav: low tone\nnew.flac: high tone\n"
    assert json.loads(run("transcribe run/hub new.flac --format jsonl --num-beams 2").out) == {
        "input": "new.flac",
        "text": "high tone",
        "language": "de",
        "segments": [{"start": 0.0, "end": 0.5, "text": "high tone"}],
    }
