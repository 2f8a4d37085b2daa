"""PEFT loads our adapters, and we load PEFT's."""

import functools
import json
import random

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import burnjax as bj
from burnjax import models, nn, store
from tests.helpers import assert_trees_close, assert_trees_equal, drawn, normal
from tests.models.hub import NEW, OLD, TEMPLATE, serving, update, write_pretrained
from tests.models.tiny import CONFIGS, SIZES, TOKENS, inputs_for, tiny as usual

KEY = jax.random.key(0)
OTHERS = {
    "phi3": models.Phi3Config(n_heads_kv=1, **SIZES),
    "modernbert": models.ModernBertConfig(head="masked_lm", pad_token=0, **SIZES),
    "dinov2": models.Dinov2Config(**{**dict(CONFIGS["vit"]), "input_shape": (2, 8, 8), "d_ff": 16}),
    "mixtral": models.MixtralConfig(n_experts=3, **SIZES),
    "qwen3_moe": models.Qwen3MoeConfig(n_experts=3, d_expert=4, **SIZES),
}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2", "bert", "xlm-roberta", "distilbert", "t5"]
FAMILIES += ["vit", "phi3", "modernbert", "dinov2"]
SEEDED = [
    pytest.param(seed, name, marks=() if name in ("llama", "gpt2", "bert") else pytest.mark.release)
    for seed, name in enumerate(FAMILIES)
]
TASKS = {
    "causal_lm": "CAUSAL_LM",
    "seq2seq_lm": "SEQ_2_SEQ_LM",
    "sequence_classification": "SEQ_CLS",
    "token_classification": "TOKEN_CLS",
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@functools.cache
def tiny(name):
    return drawn(lambda: OTHERS[name].init(KEY)).valid() if name in OTHERS else usual(name)


def inputs_of(name):
    return (inputs_for("vit")[0][..., :8],) if name == "dinov2" else inputs_for(name)


def base_of(name="llama", **options):
    models.save_pretrained(tiny(name), folder := write_pretrained("base", chat_template=TEMPLATE))
    update(folder / "config.json", **{"pad_token_id": 0} if name == "qwen2" else {})
    return models.from_pretrained(folder, **options)


def trained(model, **options):
    model = nn.apply_lora(model, options.pop("rank", 2), key=KEY, **options)
    rng = np.random.default_rng(0)
    moved = {
        id: np.asarray(x) + 0.2 * rng.standard_normal(x.shape, np.float32)
        for id, x in model.params().items()
    }
    return model.with_params(moved)


def ours(model, name="llama"):
    return np.asarray(jax.jit(lambda model, *x: model(*x))(model, *inputs_of(name)))


def theirs(model, name="llama"):
    import torch

    names = ["pixel_values"] if name in ("vit", "dinov2") else ["input_ids", "decoder_input_ids"]
    inputs = {k: torch.tensor(x) for k, x in zip(names, inputs_of(name), strict=False)}
    with torch.no_grad():
        output = model.eval()(**inputs)
    return output.get("logits", output[0]).numpy()


def in_transformers(folder="base", architecture=None, **options):
    import transformers

    with open(f"{folder}/config.json") as file:  # noqa: PTH123
        architecture = architecture or json.load(file)["architectures"][0]
    return getattr(transformers, architecture).from_pretrained(folder, **options)


def trained_in_peft(peft, base, **options):
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    with torch.no_grad():
        for x in (x for x in model.parameters() if x.requires_grad):
            x += 0.2 * torch.randn_like(x)
    model.save_pretrained("adapter")
    return model


def assert_peft_agrees(peft, recwarn, model, name, base=None):
    models.save_pretrained(model, "ours", merge=False)
    loaded = peft.PeftModel.from_pretrained(base or in_transformers(), "ours")
    assert not [x for x in recwarn if "missing" in str(x.message) or "nexpected" in str(x.message)]
    assert_trees_close(theirs(loaded, name), ours(model, name), 1e-4)
    return loaded


def config_in(folder):
    with open(f"{folder}/adapter_config.json") as file:  # noqa: PTH123
        return json.load(file)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), SEEDED)
def test_peft_loads_ours_over_generated_options(peft, recwarn, seed, name):
    rng, base = random.Random(seed), base_of(name)
    linears = [f"{k}.weight" for k, x in bj.named_modules(base).items() if isinstance(x, nn.Linear)]
    targets = rng.sample([x for x in linears if name != "t5" or x != "head.weight"], 7)
    norms = [id for id in base.params() if id.endswith("gamma")]
    model = trained(
        base,
        rank=rng.randint(1, 3),
        alpha=rng.choice([None, 3, 0.7]),
        pattern=tuple(targets),
        rank_pattern={targets[0]: 4},
        alpha_pattern={targets[1]: 9.5},
        use_rslora=rng.random() < 0.5,
        dropout=rng.choice([0, 0.1]),
        modules_to_save=rng.sample(norms, rng.randint(0, 2)),
    )
    assert np.abs(ours(model, name) - ours(base, name)).max() > 1e-2
    assert_peft_agrees(peft, recwarn, model, name)
    assert_trees_close(ours(models.from_pretrained("ours"), name), ours(model, name))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), SEEDED)
def test_we_load_pefts_over_generated_options_and_give_it_back(peft, recwarn, seed, name):
    rng, plain, base = random.Random(seed), base_of(name), in_transformers()
    kinds = {k: type(x).__name__ for k, x in base.named_modules()}
    linears = [k for k, x in kinds.items() if x in ("Linear", "Conv1D") and k.count(".") > 2]
    targets = rng.sample(linears, 5)
    expected = trained_in_peft(
        peft,
        base,
        task_type=rng.choice([None, TASKS.get(getattr(plain.config, "head", "seq2seq_lm"))]),
        r=rng.randint(1, 3),
        lora_alpha=rng.choice([1, 5]),
        target_modules=rng.choice([targets, "all-linear"]),
        rank_pattern={targets[0].rpartition(".")[2]: 4},
        alpha_pattern={rf"^{targets[1]}": 7, r"1\..*": 2},
        use_rslora=rng.random() < 0.5,
        lora_dropout=rng.choice([0, 0.1]),
        modules_to_save=rng.sample([k for k, x in kinds.items() if x.endswith("Norm")], seed % 3),
    )
    model = models.from_pretrained("adapter")
    assert_trees_close(ours(model, name), theirs(expected, name), 1e-4)
    assert_trees_equal(ours(nn.without_adapters(model), name), ours(plain, name))
    count = sum(x.numel() for x in expected.parameters() if x.requires_grad)
    assert sum(x.size for x in model.params().values()) == count
    assert_peft_agrees(peft, recwarn, model, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, True),
    ],
)
def test_a_tie_holds_only_if_peft_changed_both_alike(peft, recwarn, options, stays_tied):
    base_of()
    options = options | {"target_modules": ["q_proj", *options.get("target_modules", ())]}
    expected = theirs(trained_in_peft(peft, in_transformers(), **options))
    model = models.from_pretrained("adapter")
    assert model.config.tie_embeddings == stays_tied
    assert_trees_close(ours(model), expected, 1e-4)
    assert_peft_agrees(peft, recwarn, model, "llama")
    models.save_pretrained(model, "merged")
    assert_trees_close(theirs(in_transformers("merged")), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"modules_to_save": "embedding.*"}])
def test_peft_applies_and_merges_what_changes_a_tied_head(peft, recwarn, options):
    model = trained(base_of(), **options)
    loaded = assert_peft_agrees(peft, recwarn, model, "llama")
    assert_trees_close(theirs(loaded.merge_and_unload()), ours(model), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "roberta"])
def test_a_new_classifier_goes_both_ways(peft, recwarn, name):
    model = trained(base_of(name, num_labels=4))
    architecture = f"{name.title()}ForSequenceClassification"
    options = {"architecture": architecture, "num_labels": 4, "pad_token_id": int(name != "llama")}
    assert_peft_agrees(peft, recwarn, model, name, in_transformers(**options))
    expected = trained_in_peft(peft, in_transformers(**options), task_type="SEQ_CLS")
    assert_trees_close(ours(models.from_pretrained("adapter"), name), theirs(expected, name), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_each_expert_has_its_own_adapter(peft, recwarn, name):
    model = trained(base_of(name), pattern="blocks.*", alpha=3)
    assert_peft_agrees(peft, recwarn, model, name)
    assert_trees_equal(models.from_pretrained("ours").params(), model.params())


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize("family", ["Gemma3", "Qwen3_5"])
@pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_a_language_model_beside_a_vision_tower_goes_both_ways(peft, family, auto):
    import torch
    import transformers

    from tests.models.test_hybrid_parity import with_tower

    def logits(model):
        return model.eval()(input_ids=torch.tensor(TOKENS).long()).logits

    with_tower(family, 0).save_pretrained("base")
    load = functools.partial(getattr(transformers, auto).from_pretrained, "base")
    model = peft.get_peft_model(load(), peft.LoraConfig(target_modules="all-linear"))
    logits(model).square().mean().backward()
    torch.optim.Adam(model.parameters(), 0.02).step()
    model.save_pretrained("adapter")
    loaded = models.from_pretrained("adapter")
    assert_trees_close(ours(loaded), logits(model).detach().numpy(), 1e-4)
    models.save_pretrained(loaded, "ours", merge=False)
    back = peft.AutoPeftModelForCausalLM.from_pretrained("ours")
    assert_trees_close(logits(back).detach().numpy(), ours(loaded), 1e-4)
    if not hasattr((base := load()).model, "language_model"):
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.PeftModel.from_pretrained(base, "ours")


def test_an_adapter_comes_back_with_its_options_and_tokenizer_and_names_its_base(tmp_path):
    options = {"alpha": 6, "use_rslora": True, "dropout": 0.1, "rank_pattern": {"*.1.*": 3}}
    pattern = ("*.query.*", "*.0.mlp.up.*")
    model = trained(base_of(), pattern=pattern, modules_to_save="norm.*", **options)
    models.save_pretrained(model, "adapter", merge=False)
    assert {
        "base_model_name_or_path": str(tmp_path / "base"),
        "target_modules": ["model.layers.0.mlp.up_proj", "q_proj"],
        "modules_to_save": ["model.norm"],
        "task_type": "CAUSAL_LM",
        "r": 2,
        "lora_alpha": 6,
        "alpha_pattern": {},
        "use_rslora": True,
        "lora_dropout": 0.1,
    }.items() <= config_in("adapter").items()
    assert_trees_equal(models.from_pretrained("adapter"), model)

    update(tmp_path / "adapter/tokenizer_config.json", chat_template="Its own.")
    (tmp_path / "base").rename("moved")
    with pytest.raises(bj.InputError, match=r"base model cannot be used.* as base"):
        models.from_pretrained("adapter")
    models.save_pretrained(models.from_pretrained("adapter", base="moved"), "merged")
    assert "Its own." in (tmp_path / "merged/tokenizer_config.json").read_text()


def test_a_classifier_keeps_its_labels():
    model = trained(base_of("roberta", num_labels=2), pattern="*.query.*")
    model = model.replace(config=model.config.replace(labels=("no", "yes")))
    models.save_pretrained(model.no_grad(), "adapter", merge=False)
    loaded = models.from_pretrained("adapter")
    assert loaded.config.labels == ("no", "yes")
    assert_trees_equal(loaded.params(), model.params())


def test_a_language_models_adapter_takes_a_new_classifier_but_no_half_of_one(tmp_path):
    models.save_pretrained(trained(base_of("roberta"), pattern="*.query.*"), "lm", merge=False)
    model = models.from_pretrained("lm", num_labels=2)
    assert {id.partition(".")[0] for id in model.params()} == {"blocks", "pooler", "head"}
    models.save_pretrained(model, "adapter", merge=False)
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({k: x for k, x in store.read(path).items() if "classifier.dense" not in k}, path)
    with pytest.raises(bj.InputError, match=r"neither has classifier.dense.weight"):
        models.from_pretrained("adapter")


def test_an_adapter_is_found_by_its_name_on_the_hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.commits = {OLD: write_pretrained(tmp_path / "base"), NEW: tmp_path / "adapter"}
        model = trained(models.from_pretrained("some/model"), pattern="*.query.*")
        models.save_pretrained(model, "adapter", merge=False)
        (tmp_path / "adapter/chat_template.jinja").write_text(TEMPLATE)
        assert config_in("adapter")["revision"] == OLD
        hub.main = NEW
        assert_trees_equal(models.from_pretrained("some/model").params(), model.params())


def test_an_adapter_never_names_a_base_whose_weights_have_changed():
    merged = nn.merge_lora(trained(base_of(), pattern="*.query.*"))
    model = trained(merged, pattern="*.value.*")
    with pytest.raises(ValueError, match=r"q_proj.weight is no longer that of .*base"):
        models.save_pretrained(model, "adapter", merge=False)
    models.save_pretrained(nn.without_adapters(model), "merged")
    models.save_pretrained(model, "adapter", merge=False, base="merged")
    assert_trees_equal(models.from_pretrained("adapter").into_record(), model.into_record())


@pytest.mark.parametrize(
    "fields",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "loftq"},
        {"layer_replication": [[0, 1]]},
        {"trainable_token_indices": [1]},
        {"alora_invocation_tokens": [1]},
        {"use_some_later_variant": True},
        {"task_type": "QUESTION_ANS"},
        {"r": "two"},
    ],
    ids=str,
)
def test_what_we_lack_is_refused_by_name(tmp_path, fields):
    update(tmp_path / "adapter_config.json", **{"peft_type": "LORA"} | fields)
    with pytest.raises(bj.InputError, match=rf"adapter_config.json.* {next(iter(fields))}\b"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.self_attn.q_proj.lora_A.weight", None, "only one of its two"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", normal(3, 8), "gives it the rank 2"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", normal(2, 9), r"shape \(8, 9\)"),
        ("model.layers.0.self_attn.q_proj.base_layer.weight", normal(8, 8), "other values"),
        ("model.layers.7.input_layernorm.weight", normal(8), "layers.7.* the model lacks"),
        ("model.embed_tokens.weight", normal(15, 8), "added tokens"),
    ],
    ids=range(6),
)
def test_tensors_that_do_not_fit_are_named(tmp_path, name, tensor, message):
    models.save_pretrained(trained(base_of(), pattern="*.query.*"), "adapter", merge=False)
    path = tmp_path / "adapter/adapter_model.safetensors"
    tensors = store.read(path) | {f"base_model.model.{name}": tensor}
    save_file({k: x for k, x in tensors.items() if x is not None}, path)
    with pytest.raises(bj.InputError, match=message):
        models.from_pretrained("adapter")


def test_a_save_that_cannot_be_right_writes_nothing(tmp_path):
    base = base_of()
    for model, folder, message in [
        (base, "adapter", "no LoRA adapters"),
        (trained(base, pattern="*.query.*"), "base", "holds a model"),
        (trained(tiny("t5"), pattern="head.*"), "adapter", "no place for the change to shared"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.save_pretrained(model, folder, merge=False)
    assert not list(tmp_path.rglob("adapter*"))
