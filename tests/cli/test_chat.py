"""`burnjax generate` in a conversation, and on a file of prompts."""

import io
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from burnjax import data, models
from burnjax.run.commands import generate
from tests.helpers import drawn
from tests.models.chat import chat_model, talk, write_tokenizer
from tests.models.hub import WORDS, write_pretrained

pytestmark = pytest.mark.slow
PROMPTS = ["Hello there, how are you?", "007", " é, “so” ", "NA", "a", "Why not"]


@pytest.fixture
def answer(run):
    """Write a model that depends on its context, and return a function for its greedy answers."""
    model = drawn(lambda: chat_model().config.init(jax.random.key(0)))
    models.save_pretrained(model, write_tokenizer("model"))
    model, tokenizer = models.from_pretrained("model"), data.load_tokenizer("model")

    def answer(prompt, stops=()):
        if isinstance(prompt, str):
            start = tokenizer.encode(prompt)
        else:
            options = {"add_generation_prompt": True, "return_dict": False}
            start = tokenizer.to_transformers().apply_chat_template(prompt, **options)
        new = np.ravel(list(model.stream([start], 5, temperature=0)))
        return tokenizer.decode(new[new != 256]), "stop" if new[-1] == 256 else "length"

    return answer


def rows_of(printed):
    return [json.loads(line) for line in printed.out.split("\n")[:-1]]


def test_a_conversation_keeps_its_turns(run, answer, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\r\n"))
    printed = run("generate model --chat --tokens 5 --system Be.")
    system = [{"role": "system", "content": "Be."}]
    first = answer(system + talk("one"))[0]
    second = answer(system + talk("one", first, "two"))[0]
    assert second != answer(system + talk("two"))[0]
    assert printed.out == f"{first}\n{second}\n"
    assert "cut at 5 tokens" in printed.err


def test_at_a_terminal_ctrl_c_stops_only_the_answer(answer, monkeypatch):
    typed, written = io.StringIO("one\ntwo\n"), []
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)

    def write(text):
        written.append(text)
        if len(written) == 2:
            raise KeyboardInterrupt

    generate.generate(Path("model"), write, chat=True, tokens=5)
    begun = "".join(written[:2])
    assert "".join(written) == f"{begun}\n{answer(talk('one', begun, 'two'))[0]}\n"


@pytest.mark.parametrize("chat", [True, False])
def test_a_batch_gives_each_prompt_its_own_answer_in_the_files_order(run, answer, chat):
    Path("p.txt").write_text("\r\n\r\n".join(PROMPTS), "utf-16")
    printed = run("generate model --prompts p.txt --tokens 5 --batch-size 4", "--chat" * chat)
    expected = [(x, *answer(talk(x) if chat else x)) for x in PROMPTS]
    assert len({text for _, text, _ in expected}) > 1
    assert [tuple(row.values()) for row in rows_of(printed)] == expected


def test_rows_keep_their_columns_and_lose_their_own_last_answer(run, answer):
    rows = [{"id": 7, "messages": talk("a", "b", "c", "d")}, {"prompt": "e", "completion": "f"}]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = rows_of(run("generate model --prompts p.jsonl --tokens 5 --chat"))
    for row, given, prompt in zip(found, rows, [talk("a", "b", "c"), talk("e")], strict=True):
        assert (row.pop("generated_text"), row.pop("finish_reason")) == answer(prompt)
        assert row == given
    refusal = run("generate model --prompts p.jsonl", status=2)
    assert "p.jsonl: row 1: it is a conversation, which needs --chat" in refusal.err
    Path("p.csv").write_text("prompt,id\na,1\n,2\n")
    refusal = run("generate model --prompts p.csv --chat", status=2)
    assert ("row 3: it has 'id', but expected a prompt" in refusal.err, refusal.out) == (True, "")


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_row_that_stops_early_says_so(run, name):
    write_pretrained(name, name, config={"eos_token_id": None}, generation={})
    Path("p.txt").write_text("good\nbad plot film\nend tools")
    flags = "--tokens 4 --repetition-penalty 9"
    whole = rows_of(run("generate --prompts p.txt", name, flags))
    stop = whole[1]["generated_text"].split()[1]
    write_pretrained(name, name, config={"eos_token_id": WORDS.index(stop)}, generation={})
    row = rows_of(run("generate --prompts p.txt", name, flags))[1]
    alone = run("generate", name, flags, ["--prompt", row["prompt"]]).out
    assert alone == row["prompt"] * (name == "llama") + row["generated_text"] + "\n"
    assert (len(row["generated_text"].split()), row["finish_reason"]) == (1, "stop")
