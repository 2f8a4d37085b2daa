"""`burnjax generate`, and what a run keeps of its pretrained model for it."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tokenizers

from burnjax import data
from burnjax.run.trained import load_run
from burnjax.run.writer import pieces
from tests.models.hub import NEW, OLD, TEMPLATE, WORDS, serving, update, write_pretrained
from tests.models.tiny import tiny

RELEASED = Path(__file__).parent / "released/0.2.0"
CHAT = [WORDS.index(word) for word in ("user", ":", "good", "assistant", ":")]


def answer(model, prompt, **options):
    options = {"temperature": 0, "repetition_penalty": 9, "stop_tokens": ()} | options
    return model.generate([prompt], 6, **options)[0, -6:].tolist()


def words(tokens):
    return [WORDS[token] for token in tokens if WORDS[token] != "<pad>"]


@pytest.mark.parametrize(
    ("name", "flags", "prompt"), [("llama", "--chat", CHAT), ("t5", "", [2, 7])]
)
def test_a_pretrained_model_answers_as_its_generation_config_says(run, name, flags, prompt):
    tokens = answer(tiny(name), prompt)
    end = next(at for at in range(2, 6) if tokens[at] not in tokens[:at])
    generation = {"eos_token_id": tokens[end], "repetition_penalty": 9}
    files = {"config": {"eos_token_id": None}, "generation": generation}
    write_pretrained(name, name, **files, chat_template=TEMPLATE, pad_token="<pad>")
    assert run("generate --prompt good", name, flags).out.split() == words(tokens[:end])
    update(Path(name, "generation_config.json"), max_new_tokens=1)
    assert run("generate --prompt good", name, flags).out.split() == words(tokens[:1])


def test_a_field_that_it_lacks_is_refused_unless_the_config_is_ignored(run):
    write_pretrained("llama", generation={"no_repeat_ngram_size": 3})
    refusal = run("generate llama --prompt good", status=2)
    assert ("no_repeat_ngram_size" in refusal.err, refusal.out) == (True, "")
    assert run("generate llama --prompt good --tokens 0 --ignore-generation-config").out == "good\n"
    assert "has no chat template" in run("generate llama --chat", status=2).err


@pytest.mark.parametrize("flag", ["--prompt", "--system"])
def test_a_prompt_that_is_not_utf8_is_named(run, flag):
    printed = run("generate llama --chat", [flag, "caf\udce9"], status=2)
    assert f"{flag} is not UTF-8 text, at character 4" in printed.err


@pytest.mark.slow
def test_a_run_records_its_commit_resumes_from_it_and_chats_without_the_hub(run, monkeypatch):
    Path("t.txt").write_text("good film bad plot " * 20)
    text = 'data = {kind = "text", path = "t.txt", length = 8}\nmodel.pretrained = "some/model"'
    Path("run.toml").write_text(text + "\noptimizer.lr = 1e-9")
    first, second, *_ = answer(tiny("llama"), CHAT)
    stops = (next(x for x in range(13) if x not in (first, second)), second)
    generation = {"eos_token_id": stops, "repetition_penalty": 9}
    files = {"config": {"eos_token_id": stops[0]}, "generation": generation}
    with serving(monkeypatch, Path("cache").absolute()) as hub:
        hub.commits[OLD] = write_pretrained("old", **files, chat_template=TEMPLATE).absolute()
        hub.commits[NEW] = write_pretrained("new", "qwen3").absolute()
        run("train run.toml --out run --set train.epochs=1")
        assert tomllib.loads(Path("run/config.toml").read_text())["model"]["revision"] == OLD
        hub.main = NEW
        shutil.rmtree("cache")
        assert "Resuming" in run("train run.toml --out run --resume --set train.epochs=2").err
        shutil.rmtree("cache")
        hub.requests.clear()
        printed = run("generate run --chat --prompt good --tokens 6").out
        assert not hub.requests
    assert load_run(Path("run")).model.config.stop_tokens == stops
    assert printed.split() == [WORDS[first]]


@pytest.mark.slow
def test_a_released_run_resumes_though_its_model_now_has_more_to_say(run):
    shutil.copytree(RELEASED, "runs")
    update(Path("runs/data/llama/generation_config.json"), eos_token_id=[2, 3], top_k=3)
    update(Path("runs/data/llama/tokenizer_config.json"), chat_template=TEMPLATE)
    assert "Resuming" in run("train runs/qlora/run.toml --out runs/qlora/stopped --resume").err
    assert run("generate runs/qlora/stopped --chat --prompt good --tokens 3").out.split()


@pytest.mark.slow
def test_a_table_run_keeps_the_path_of_its_own_tokenizer(run):
    write_pretrained("own")
    Path("t.csv").write_text(
        "text,y\n" + "".join(f"good film {n},{'ab'[n % 2]}\n" for n in range(20))
    )
    Path("run.toml").write_text(
        'data = {kind = "csv", path = "t.csv", target = "y", text = "text", tokenizer = "own"}\n'
        'model = {kind = "transformer_classifier", d_model = 4, n_layers = 1}\ntrain.epochs = 1'
    )
    run("train run.toml --out run")
    assert tomllib.loads(Path("run/config.toml").read_text())["data"]["tokenizer"].endswith("own")


@pytest.mark.slow
def test_the_command_neither_imports_pytorch_nor_mentions_it(tmp_path):
    write_pretrained(tmp_path, config={"bos_token_id": 2}, chat_template=TEMPLATE)
    program = "import sys; from burnjax.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "generate", tmp_path, "--chat", "--prompt=good"]
    command.append("--tokens=0")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not re.search("PyTorch|transformers|RoPE", done.stderr)


def test_a_character_is_printed_only_when_it_is_whole():
    assert list(pieces(data.ByteTokenizer(), [97], "é€".encode())) == ["", "é", "", "", "€", ""]


def test_the_pieces_make_the_whole_text_with_spaces_and_byte_fallback(tmp_path):
    names = ["<pad>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in "é€".encode())]
    library = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(names)}, []))
    steps = tokenizers.decoders
    library.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    library.enable_padding(pad_id=0)
    (tmp_path / "tokenizer.json").write_text(library.to_str(), "utf-8")
    tokens = [2, 0, 2, 1, 1, 2, 3, 4, 5, 6, 7, 8, 4, 5, 2]
    assert "".join(pieces(data.load_tokenizer(tmp_path), [], tokens)) == "a a   abé€é a"


@pytest.mark.parametrize("token", [97, 255, 256], ids=["text", "invalid", "spare"])
def test_printing_takes_linear_time(token):
    class Counting(data.ByteTokenizer):
        longest = 0

        def decode(self, tokens):
            self.longest = max(self.longest, len(tokens))
            return super().decode(tokens)

    printed = "".join(pieces(tokenizer := Counting(), [97], [token] * 1000))
    assert len(printed) == 1000 * (token < 256)
    assert tokenizer.longest <= 128
