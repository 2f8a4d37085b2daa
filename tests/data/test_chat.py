"""Reading conversations, finding the assistant's tokens, and packing."""

import csv
import datetime
import json
import re
import sqlite3

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from burnjax import InputError, data
from burnjax.data._internal import (
    CHAT_COLUMNS,
    ChatTemplate,
    chat_of,
    marked,
    pair_of,
    read_records,
)
from tests.models.chat import CHATML, talk, write_tokenizer

pytest.importorskip("transformers")

EACH = "{% for m in messages %}"
TOOLS = CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for x in m.tool_calls %}{{ x.function | tojson }}{% endfor %}",
).replace(EACH, "{{ tools | tojson if tools }}" + EACH)
CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return data.load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def shown(tokenizer, row, template=CHATML):
    own = tokenizer.with_chat_template(template)
    return [marked(each, own) for each in data.tokenize_chat(own, row)]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            EACH + "{{ m.role[0] }}:{{ m.content }}<|im_end|>\n{% endfor %}"
            "{{ 'a:' if add_generation_prompt }}",
            ["u:A<|im_end|>\na:⟦A<|im_end|>⟧\nu:B<|im_end|>\na:⟦é B<|im_end|>⟧"],
            id="an answer that repeats its question",
        ),
        pytest.param(
            EACH + "{{ m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}<eos>"
            "{% endfor %}{{ 'a:' if add_generation_prompt }}",
            ["u:A<eos>a:⟦A<eos>⟧u:B<eos>a:⟦é B<eos>⟧"],
            id="a generation tag",
        ),
        pytest.param(
            EACH + "{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
            "{{ 'a:' if add_generation_prompt else '<eos>' }}",
            ["u:A<|im_end|>a:⟦A<|im_end|>⟧u:B<|im_end|>a:⟦é B<|im_end|>⟧"],
            id="another token at the very end",
        ),
        pytest.param(
            EACH + "{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}",
            ["u:A<eos>⟦a:A<eos>⟧u:B<eos>⟦a:é B<eos>⟧"],
            id="without a generation prompt, the model writes its own header",
        ),
        pytest.param(
            EACH + "{{ m.role[0] }}:{{ '<think/>' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}<eos>{% endfor %}{{ 'a:' if add_generation_prompt }}",
            ["u:A<eos>a:⟦<think/>A<eos>⟧", "u:A<eos>a:A<eos>u:B<eos>a:⟦<think/>é B<eos>⟧"],
            id="earlier turns are rewritten",
        ),
        pytest.param(
            EACH + "{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
            "{{ 'a:<think>' if add_generation_prompt }}",
            ["u:A<eos>a:⟦A<eos>⟧u:B<eos>a:⟦é B<eos>⟧"],
            id="only the prompt opens the reasoning",
        ),
        pytest.param(
            EACH + "{% if m.role == 'user' %}[{{ 'rules ' if loop.last }}{{ m.content }}]"
            "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}",
            ["[rules A]⟦A<eos>⟧", "[A]A<eos>[rules B]⟦é B<eos>⟧"],
            id="the last question is rendered otherwise",
        ),
        pytest.param(
            EACH + "{{ '<s>' if m.role == 'user' else '<|im_start|>' }}{{ m.content }}{% endfor %}"
            "{{ '<|im_start|>' if add_generation_prompt }}",
            ["<s>A<|im_start|>⟦A<s>⟧B<|im_start|>⟦é B<s>⟧"],
            id="the next role ends a turn",
        ),
    ],
)
def test_the_assistants_turns_and_end_tokens_are_scored(tokenizer, template, expected):
    assert shown(tokenizer, {"messages": talk("A", "A", "B", "é B")}, template) == expected


def test_without_a_template_a_completion_follows_its_prompt(tokenizer):
    assert shown(tokenizer, {"prompt": "1+1=", "completion": " 2"}, "") == ["<s>1+1=⟦ 2<eos>⟧"]


def test_only_the_completion_and_weighted_turns_are_scored(tokenizer):
    *prompt, answer = turns = talk("A", "B", "C", "D")
    unweighted = [turns[0], turns[1] | {"weight": 0}, *turns[2:]]
    for row in ({"prompt": prompt, "completion": [answer]}, {"messages": unweighted}):
        assert re.findall("⟦(.*?)⟧", *shown(tokenizer, row)) == ["D<|im_end|>"]


def test_a_template_sees_the_runs_date(tokenizer):
    own = tokenizer.with_chat_template("{{ strftime_now('%d %b') }}" + CHATML)
    template = ChatTemplate(own, datetime.date(2020, 2, 29))
    assert marked(*template.scored(chat_of({"messages": talk("A", "B")})), own)[:6] == "29 Feb"


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [
                {"from": x, "value": y} for x, y in (("human", "A\n\nB"), ("gpt", "7"))
            ]
        },
        {"instruction": "A", "input": "B", "output": "7"},
        {"instruction": "A", "input": "B", "output": "7", "prompt": "A B 7"},
        {"question": "A", "context": "B", "answer": "7"},
        {"input": "A\n\nB", "output": "7"},
        {"instruction": "A", "context": "B", "response": "7"},
        {"prompt": "A\n\nB", "completion": 7, "messages": None},
        {"messages": json.dumps(talk("A\n\nB", "7"))},
        {"messages": talk([{"type": "text", "text": "A\n\nB"}], "7")},
    ],
)
def test_each_layout_gives_the_same_messages(row):
    expected = [{"role": "system", "content": "S"}, *talk("A\n\nB", "7")]
    assert chat_of(row | {"system": "S"}).messages == expected


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}]},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_a_tool_call_is_scored_and_its_result_is_not(tokenizer, turn):
    question, answer = talk("A", "B")
    messages = [question, turn, {"role": "tool", "content": "2"}, answer]
    (text,) = shown(tokenizer, {"messages": messages, "tools": '[{"name": "add"}]'}, TOOLS)
    assert text.startswith('[{"name": "add"}]')
    assert re.findall("⟦(.*?)<", text) == [json.dumps(CALL), "B"]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": talk("A", " ")}, CHATML, "nothing to score"),
        ({"messages": talk(None, "B")}, CHATML, "message 1 of messages is the user's and is blank"),
        ({"messages": "[{"}, CHATML, "expected JSON"),
        (
            {"messages": [{"role": "user"}]},
            CHATML,
            "message 1 of messages has 'role', but expected",
        ),
        ({"messages": talk([{"type": "image"}], "B")}, CHATML, "but expected text"),
        ({"messages": talk("A", "B"), "tools": [CALL]}, CHATML, "tools, which the chat template"),
        ({"prompt": "A", "completion": {"role": "gpt", "tool_calls": [CALL]}}, CHATML, "out 'add'"),
        ({"messages": talk("A", "B", "C", "D")}, "", "has no chat template"),
        ({"messages": talk("A", "B")}, "{{ raise_exception('No') }}", r"\(TemplateError: No\)"),
        (
            {"messages": talk("A", "B"), "system": "S"},
            CHATML.replace(EACH, "{% for m in messages if m.role != 'system' %}"),
            "leaves out messages with the role 'system'",
        ),
    ],
)
def test_what_would_be_lost_is_refused(tokenizer, row, template, message):
    with pytest.raises(InputError, match=message):
        shown(tokenizer, row, template)


def test_whole_conversations_share_their_prompt():
    row = {"prompt": "C", "chosen": talk("A", "B", "C", "D"), "rejected": talk("A", "B", "C", "E")}
    assert [(x.messages, x.start) for x in pair_of(row)] == [(row[x], 3) for x in [*row][1:]]
    with pytest.raises(InputError, match="differ at message 1"):
        pair_of(row | {"rejected": talk("Z", "E")})


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet", "sqlite"])
def test_texts_stay_as_they_were_written_in_any_format(tmp_path, suffix):
    rows = [{"prompt": "NA", "completion": "007"}, {"prompt": "e\u0301", "completion": "  a\n\tb "}]
    path = tmp_path / f"rows.{suffix}"
    if suffix == "csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([["Prompt", "Completion"], *map(dict.values, rows)])
    elif suffix == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif suffix == "sqlite":
        with sqlite3.connect(path) as database:
            database.execute("CREATE TABLE rows (prompt TEXT, completion TEXT)")
            database.executemany("INSERT INTO rows VALUES (:prompt, :completion)", rows)
        database.close()
    else:
        lines = "\n\n".join(map(json.dumps, rows))
        path.write_text(json.dumps(rows, indent=1) if suffix == "json" else lines)
    lines = {"jsonl": (1, 3), "json": (2, 6), "csv": (2, 3)}.get(suffix, (1, 2))
    assert read_records(path, {}, CHAT_COLUMNS)[0] == dict(zip(lines, rows, strict=True))


def uneven(count, seed=0):
    lengths = 2 + (40 * np.random.default_rng(seed).lognormal(0, 0.7, count)).astype(int)
    return [{"input_ids": np.full(length, at + 1)} for at, length in enumerate(lengths)]


@pytest.mark.parametrize(("count", "size", "devices"), [(200, 16, 1), (203, 32, 2), (4500, 16, 1)])
def test_packing_keeps_each_example_whole_in_batches_of_one_shape(count, size, devices):
    examples = uneven(count)
    batches = list(data.packing_loader(examples, size, devices=devices))
    assert len(batches) == -(-count // size)
    tokens = np.stack([batch["input_ids"] for batch in batches])
    assert np.bincount(tokens.ravel())[1:].tolist() == [len(x["input_ids"]) for x in examples]
    assert (tokens > 0).mean() > 0.93
    padded = data.packing_loader(examples, size, packing=False)
    heights = {len(x): x.shape[1] for x in (batch["labels"] for batch in padded)}
    assert len(heights) == len(set(heights.values())) <= 3  # A resume sees the same shapes.
    for one, other in zip(batches, padded, strict=True):
        assert {*one["input_ids"].ravel()} - {0} == {*other["input_ids"].ravel()} - {0}


def test_one_long_example_widens_no_other_batch():
    loader = data.packing_loader([*uneven(100), {"input_ids": np.ones(5000, int)}], 8)
    *others, widest = sorted(batch["input_ids"].size for batch in loader)
    assert widest >= 5000 > 8 * max(others)
