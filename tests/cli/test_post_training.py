"""Chat tuning, DPO, GRPO and distillation from a config."""

import json
from pathlib import Path

import pytest

from burnjax import data, models
from tests.cli.methods import ROWS, write_method, write_rows
from tests.models.chat import CHATML, END, talk

pytest.importorskip("transformers")


def history(folder, split):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


@pytest.mark.slow
def test_a_chat_run_shows_its_mask_learns_and_ends_its_turns(run):
    write_method("chat")
    said = run("train run.toml --out out").err
    assert "<|im_start|>assistant\n⟦aaa" in said
    assert "a<|im_end|>⟧" in said
    first, *_, last = history("out", "valid")
    initial = json.loads(Path("out/summary.json").read_text())["baseline"]
    assert last["perplexity"] < first["perplexity"] < initial["perplexity"]
    assert json.loads(run("evaluate out").out)["loss"] == pytest.approx(last["loss"], rel=1e-5)
    run("export out --format hub --out hub")
    assert models.from_pretrained("hub").config.stop_tokens == (256, END)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "changed"),
    [
        ("chat", "data.packing=false"),
        ("chat", "train.devices=2"),
        ("dpo", "data.packing=false"),
        ("full dpo", "train.devices=2 --set train.sharding=fsdp"),
        ("grpo", "train.devices=2"),
        ("distillation", "train.devices=2 --set train.sharding=fsdp"),
    ],
)
@pytest.mark.release
def test_packing_and_devices_change_no_loss(run, method, changed):
    write_method(method)
    options = "--set train.max_steps=2 --set train.log_every=1 --set optimizer.kind=sgd"
    run("train run.toml --out one", options)
    run("train run.toml --out other --set", changed, options)
    for split in ("steps", "valid"):
        for expected, found in zip(history("one", split), history("other", split), strict=True):
            # At first, DPO's margins are rounding errors, whose sign says nothing.
            names = expected.keys() - {"split", "accuracy"}
            assert {x: found[x] for x in names} == pytest.approx(
                {x: expected[x] for x in names}, rel=2e-4, abs=2e-6
            )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("method", "metric", "sign"),
    [
        ("dpo", "margin", 1),
        ("full dpo", "margin", 1),
        ("grpo", "reward", 1),
        ("full grpo", "reward", 1),
        ("distillation", "kl", -1),
    ],
)
@pytest.mark.release
def test_each_method_improves_its_measure(run, method, metric, sign, precision):
    write_method(method)
    run(f"train run.toml --out out --set train.precision={precision} --set train.monitor={metric}")
    first, *_, last = history("out", "train")
    assert sign * last[metric] > sign * first[metric]
    assert "grpo" not in method or {"length", "kl"} <= last.keys()
    scores = json.loads(run("evaluate out --trust-code").out)
    assert scores[metric] == pytest.approx(history("out", "valid")[-1][metric], rel=1e-4)


@pytest.mark.slow
def test_a_template_of_ones_own_goes_out_with_the_model(run):
    write_method("chat", template=None)
    Path("own.jinja").write_text(CHATML)
    run("train run.toml --out out --set data.chat_template=own.jinja --set train.epochs=1")
    run("export out --format hub --out hub")
    assert data.load_tokenizer("hub").options["chat_template"] == CHATML


def test_bad_rows_are_named_by_their_lines(run):
    write_method("chat")
    bad = [{"messages": talk("a")}, {"messages": talk("a", "b" * 200)}, {"text": "a"}]
    write_rows([*ROWS["chat"][:2], *bad, {"messages": [{"role": "robot", "content": "a"}]}])
    said = run("train run.toml", status=2).err
    assert "row 3: it has nothing to score" in said
    assert "row 4: it has 221 tokens, but the limit is 128" in said
    assert "row 5: it has 'text', but expected messages" in said
    assert "row 6: message 1 of messages has the role 'robot'" in said
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("method", "setting", "message"),
    [
        ("chat", "train.beta=0.1", "train.beta needs the task dpo or grpo"),
        ("chat", "train.temperature=2", "train.temperature needs train.teacher"),
        ("dpo", "train.teacher=base", "train.teacher needs the task"),
        ("grpo", "train.reward=[]", "GRPO needs train.reward"),
        ("grpo", "train.max_new_tokens=120", "data.length less train.max_new_tokens leaves 8"),
    ],
)
def test_a_key_that_does_not_fit_is_refused(run, method, setting, message):
    write_method(method)
    assert message in run("train run.toml --set", setting, status=2).err


def test_a_teacher_with_another_tokenizer_is_refused(run):
    write_method("distillation")
    path = Path("teacher/tokenizer.json")
    path.write_text(path.read_text().replace("<|im_end|>", "<|end|>"))
    assert f"its token {END} is '<|end|>'" in run("train run.toml", status=2).err
