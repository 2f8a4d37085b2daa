"""Tokenizers and chat templates of pretrained models, against transformers' `AutoTokenizer`."""

import datetime
import json
import subprocess
import sys

import pytest

from burnjax import data, models
from burnjax._utils.hub_library import import_transformers
from burnjax.core import InputError
from burnjax.data._internal import Chat, ChatTemplate
from tests.models.hub import TEMPLATE, WORDS, update, write_pretrained

MESSAGES = [{"role": "user", "content": "good film"}]


def auto(folder):
    return import_transformers("The test").AutoTokenizer.from_pretrained(folder)


def stored(tokenizer):
    return data.Tokenizer.from_json(tokenizer.to_json())


@pytest.fixture
def wordpiece(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\nfilm\n##s\n")
    update(tmp_path / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    return tmp_path


def test_a_vocabulary_gets_its_added_and_special_tokens(wordpiece):
    update(wordpiece / "added_tokens.json", covid=8)
    tokenizer, text = stored(data.load_tokenizer(wordpiece)), "Good covid films"
    assert tokenizer.encode(text).tolist() == auto(wordpiece)(text).input_ids == [2, 5, 8, 6, 7, 3]
    assert tokenizer.encode_padded(["good", text], 4).tolist() == [[2, 5, 3, 0], [2, 5, 8, 3]]


def test_a_corpus_gets_no_special_tokens_around_its_pieces(wordpiece):
    (path := wordpiece / "text.txt").write_text("good film " * 9)
    corpus = data.load_text(path, 4, tokenizer=str(wordpiece), valid_fraction=0)
    assert corpus.train.tokens.tolist() == [5, 6] * 9


def test_a_tokenizer_json_alone_needs_no_transformers(tmp_path, monkeypatch):
    write_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert data.load_tokenizer(tmp_path / "tokenizer.json").encode("good").tolist() == [2, 7]
    with pytest.raises(InputError, match=r"needs transformers .*burnjax\[hub\]"):
        data.load_tokenizer(tmp_path)
    assert models.from_pretrained(tmp_path, num_labels=2).head.d_output == 2


def test_a_stored_tokenizer_of_an_earlier_release_still_adds_no_special_tokens(tmp_path):
    settings = json.loads((write_pretrained(tmp_path) / "tokenizer.json").read_text())
    old = data.Tokenizer.from_json(json.dumps({"kind": "tokenizers", "settings": settings}))
    assert old.encode_padded(["good"], 2).tolist() == [[7, 13]]


def test_ones_own_tokenizer_beside_a_gpt2_is_not_read_as_gpt2s(tmp_path):
    (write_pretrained(tmp_path, "gpt2") / "tokenizer_config.json").unlink()
    assert data.load_tokenizer(tmp_path).encode("good film").tolist() == [2, 7, 9]


def test_a_family_that_transformers_lacks_has_its_tokenizer(tmp_path):
    write_pretrained(tmp_path, config={"model_type": "own"})
    assert data.load_tokenizer(tmp_path).eos_token == 3
    (tmp_path / "tokenizer_config.json").unlink()
    assert data.load_tokenizer(tmp_path).encode("good").tolist() == [2, 7]


def test_a_folder_without_a_vocabulary_or_with_a_broken_one_is_refused(tmp_path):
    (write_pretrained(tmp_path, "bert") / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="Cannot use the tokenizer of"):
        data.load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json or vocab\.txt"):
        data.load_tokenizer(tmp_path)


def test_a_pad_token_that_also_ends_a_text_is_decoded(tmp_path):
    tokenizer = data.load_tokenizer(write_pretrained(tmp_path, pad_token="</s>"))
    assert (tokenizer.pad_token, tokenizer.eos_token) == (3, 3)
    assert tokenizer.decode([7, 3]) == "good </s>"


def test_undecodable_bytes_in_a_text_are_named(wordpiece):
    with pytest.raises(InputError, match="not Unicode, at character 3"):
        data.load_tokenizer(wordpiece).encode("go\udcff")


def test_a_repositorys_code_never_runs_and_nothing_is_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked."))
    own = {"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}, "tokenizer_class": "Own"}
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    write_pretrained(tmp_path, config=config, **own)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="has code of its own, which burnjax never runs"):
        data.load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def prompted(tokenizer):
    return ChatTemplate(tokenizer, datetime.date.today()).prompt(Chat(MESSAGES)).tolist()


@pytest.mark.parametrize(
    "template",
    [
        "{% if tools is not none %}tools {% endif %}{{ bos_token }}" + TEMPLATE,
        "{% generation %}{{ bos_token }}{% endgeneration %}" + TEMPLATE,
        [{"name": "default", "template": "<s>" + TEMPLATE}, {"name": "tool_use", "template": "x"}],
    ],
)
def test_a_chat_has_transformers_tokens(tmp_path, template):
    write_pretrained(tmp_path, chat_template=template)
    found = prompted(stored(data.load_tokenizer(tmp_path)))
    theirs = auto(tmp_path).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert found == theirs["input_ids"]
    assert " ".join(WORDS[x] for x in found) == "<s> user : good film assistant :"


@pytest.mark.parametrize("template", ["{{ 1/0 }}", "{% if %}", "{{ raise_exception('No.') }}"])
def test_a_template_that_fails_is_named(tmp_path, template):
    (write_pretrained(tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match="the chat template failed"):
        prompted(data.load_tokenizer(tmp_path))


@pytest.mark.slow
def test_without_pytorch_nothing_says_so(wordpiece):
    program = "import sys; sys.modules['torch'] = None; from burnjax import data\n"
    program += "print(data.load_tokenizer(sys.argv[1]).encode('good'))"
    done = subprocess.run(
        [sys.executable, "-c", program, wordpiece], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("[2 5 3]\n", "")


@pytest.mark.downloads
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "distilbert/distilgpt2",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_a_tokenizer_of_the_hub_gives_autotokenizers_ids(name):
    ours, theirs = stored(data.load_tokenizer(name)), auto(name)
    for text in ("Hello,  wörld 2024!\n 日本語", "", "a <mask> [SEP] </s> <|im_end|>"):
        assert ours.encode(text).tolist() == theirs(text).input_ids
    assert ours.eos_token == theirs.eos_token_id
