"""`burnjax export --format peft` and `gguf`, and runs that start from an adapter."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from burnjax import models, nn
from burnjax.run.trained import load_run
from tests.cli.test_fine_tuning import write_model
from tests.cli.test_post_training import ROWS, write_method, write_rows
from tests.helpers import assert_trees_close
from tests.models.chat import END
from tests.models.test_gguf import llama_server, needs_llama_cpp

pytestmark = [pytest.mark.slow, pytest.mark.release]
TOKENS = np.arange(40, 60).reshape(2, 10)
LORA = (
    'lora = { rank = 2, alpha = 3, use_rslora = true, dropout = 0.1, modules_to_save = "norm.*", '
    'rank_pattern = { "*.query.*" = 3 }, alpha_pattern = { "*.mlp.*" = 5 } }'
)


def train_chat(run):
    write_method("chat")
    (config := Path("run.toml")).write_text(config.read_text().replace("lora = 2", LORA))
    run("train run.toml --out run --set train.epochs=1")


def test_a_run_with_all_options_resumes_and_its_adapter_works_in_peft_and_here(run):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    train_chat(run)
    assert "Resuming" in run("train run.toml --out run --resume").err
    Path("base").rename("away")
    assert run("export run --format peft --format hub --out out").out.split() == [
        *(str(Path("out", name)) for name in ("peft", "hub"))
    ]
    Path("away").rename("base")
    expected, loaded = load_run(Path("run")).model(TOKENS), models.from_pretrained("out/peft")
    assert_trees_close(loaded(TOKENS), expected)
    assert END in loaded.config.stop_tokens
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("out/peft")
    assert_trees_close(theirs(torch.tensor(TOKENS)).logits.detach().numpy(), expected, 1e-4)
    flags = "--chat --prompt abc --tokens 4"
    Path("base").rename("away")
    assert run("generate out/peft --base away", flags).out == run("generate run", flags).out


def test_a_run_starts_from_an_adapter_merged_into_its_base(run):
    train_chat(run)
    run("export run --format peft --out sft")
    write_rows(ROWS["preferences"])
    changes = "--set model.pretrained=sft --set data.kind=preferences --set train.epochs=1"
    run("train run.toml --out dpo", changes)
    reference = nn.without_adapters(load_run(Path("dpo")).model)
    assert_trees_close(reference(TOKENS), models.from_pretrained("sft")(TOKENS))
    shutil.rmtree("sft")
    assert "another adapter merged in" in run("export dpo --format peft", status=2).err


@pytest.mark.parametrize("target", ["label", "price"])
def test_a_classifiers_adapter_gives_the_runs_answers(run, target):
    write_model("roberta", tokenizer_class="PreTrainedTokenizerFast", pad_token="[UNK]")
    values = {"label": ("no", "yes"), "price": (1000.5, 1090.25)}[target]
    rows = (f"{'film ' * (n % 5)}{('good', 'bad')[n % 2]},{values[n % 2]}\n" for n in range(40))
    Path("t.csv").write_text("text,y\n" + "".join(rows))
    task = "regression" if target == "price" else "classification"
    Path("run.toml").write_text(
        f'data = {{kind = "csv", path = "t.csv", target = "y", text = "text", task = "{task}"}}\n'
        'model = {pretrained = "roberta", lora = 2}\noptimizer.lr = 0.01\ntrain.epochs = 1'
    )
    run("train run.toml --out run")
    run("export run --format peft")
    loaded, whole = models.from_pretrained("run/peft"), models.from_pretrained("run")
    assert_trees_close(loaded(TOKENS % 5), whole(TOKENS % 5))
    assert loaded.config.labels == whole.config.labels
    assert "GGUF is written only for" in run("export run --format gguf", status=2).err


@needs_llama_cpp
def test_llama_cpp_continues_a_text_as_a_run_from_scratch_does(run):
    Path("t.txt").write_text("to be, or not to be: naïve.\n" * 60, "utf-8")
    Path("run.toml").write_text(
        'data = {kind = "text", path = "t.txt", length = 32}\noptimizer.lr = 0.01\n'
        'model = {kind = "llama", d_model = 32, d_ff = 32, n_layers = 1}\ntrain.epochs = 30'
    )
    run("train run.toml --out run")
    assert "needs model.pretrained" in run("export run --format peft", status=2).err
    assert "needs --format gguf" in run("export run --dtype q8_0", status=2).err
    assert run("export run --format gguf").out.split() == [str(Path("run/model.gguf"))]
    expected = run("generate run --temperature 0 --tokens 20", ["--prompt", "not to"]).out
    with llama_server(Path("run/model.gguf")) as post:
        text = "".join(map(chr, range(1, 300))) + "日本🙂"
        assert post("tokenize", content=text, add_special=True)["tokens"] == list(text.encode())
        found = post("completion", prompt="not to", n_predict=20, temperature=0)["content"]
    assert f"not to{found}\n" == expected
