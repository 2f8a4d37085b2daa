"""Mixtral, Qwen3-MoE and Phi-3 against transformers: tiny random models over drawn options."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import burnjax as bj
from burnjax import models, nn, store, train
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_equal, normal
from tests.models.hub import update
from tests.models.test_transformers_parity import (
    ACTIVATIONS,
    CLASSIFIERS,
    ROPES,
    assert_near,
    call,
    torch,
    transformers,
)
from tests.models.tiny import MASK_PAD, TOKENS

pytestmark = pytest.mark.slow


def options_of(family, seed):
    rng = np.random.default_rng([seed, len(family)])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    options = {"vocab_size": 13, "hidden_size": 16, "intermediate_size": 24, "num_labels": 3}
    options |= {"pad_token_id": 1, "bos_token_id": None, "eos_token_id": None}
    options |= {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_act": pick(*ACTIVATIONS)}
    options |= {"num_key_value_heads": pick(1, 2), "tie_word_embeddings": pick(True, False)}
    options |= {"sliding_window": [None, 3][seed % 2], "max_position_embeddings": 256}
    if family == "Phi3":
        share, rope = [0.75, 1.0, 0.5][seed % 3], {"rope_theta": 10.0}
        if seed % 4 < 3:  # Every row has 4 to 7 tokens.
            options["original_max_position_embeddings"] = [10, 3, 7][seed % 4]
            short, long = rng.uniform(1, 5, (2, int(4 * share))).tolist()
            rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long}
            rope |= pick({}, {"factor": 3.0}, {"attention_factor": 1.3})
        rope |= {"partial_rotary_factor": share}
        return options | {"rope_parameters": rope, "resid_pdrop": 0.1, "embd_pdrop": 0.1}
    options |= {"rope_parameters": ROPES[pick(0, 1, 3, 4)] | {"rope_theta": 10.0}}
    options |= {"num_local_experts": pick(3, 5, 11), "num_experts_per_tok": pick(2, 3)}
    options |= pick({}, {"head_dim": 6})
    if family == "Mixtral":
        return options | {"router_jitter_noise": pick(0.0, 0.1)}
    return options | {
        "moe_intermediate_size": 12,
        "num_hidden_layers": 3,
        "norm_topk_prob": seed % 3 == 0,
        "use_sliding_window": seed < 3,
        "attention_bias": pick(True, False),
        **[{"mlp_only_layers": [1]}, {"decoder_sparse_step": 2}, {}][seed % 3],
    }


def random_model(family, seed, head="ForCausalLM", **changes):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**options_of(family, seed) | changes)
    model = getattr(transformers, family + head)(config).eval()
    for name, tensor in model.state_dict().items():
        tensor.uniform_(0.5, 1.5) if "norm" in name else tensor.normal_(0, 0.3)
    return model


def assert_same_gradients(ours, gradients, theirs, folder):
    """Each side writes its gradients as weights, which lines up their names and layouts."""
    models.save_pretrained(ours.with_params(gradients), folder / "found")
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(folder / "wanted")
    found, wanted = (store.read(folder / x / "model.safetensors") for x in ("found", "wanted"))
    assert found.keys() == wanted.keys()
    largest = max(abs(x).max() for x in wanted.values())
    for name, array in wanted.items():
        assert_near(found[name], array, name, floor=largest / 100)


FAMILIES = ["Mixtral", "Qwen3Moe", "Phi3"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.release) for seed in range(1, 8))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_matches_and_goes_back(family, seed, tmp_path):
    theirs = random_model(family, seed, ["ForCausalLM", "Model", *CLASSIFIERS][seed % 4])
    theirs.save_pretrained(tmp_path / "theirs")
    ours, tokens = models.from_pretrained(tmp_path / "theirs"), np.where(MASK_PAD, 1, TOKENS)
    expected = call(theirs, [tokens], MASK_PAD)
    counts = ~MASK_PAD[..., None] if expected.ndim == 3 else True
    cotangent = normal(*expected.shape, seed=1) * counts
    expected.backward(torch.tensor(cotangent))

    @compiled
    def both(params):
        output, back = jax.vjp(lambda x: ours.with_params(x)(tokens, mask_pad=MASK_PAD), params)
        return output, *back(cotangent)

    output, gradients = both(ours.params())
    assert_near(output * counts, expected.detach().numpy() * counts)

    # Without what it came with, every field and name is written anew.
    fresh = jax.eval_shape(ours.config.init, jax.random.key(0)).with_params(ours.params())
    for name, model in (("ours", ours), ("fresh", fresh)):
        models.save_pretrained(model, tmp_path / name)
        back, report = type(theirs).from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        assert torch.equal(call(back, [tokens], MASK_PAD), expected)
    assert_same_gradients(ours, gradients, theirs, tmp_path)


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_the_loss_has_the_load_balancing_term_without_the_padding(family, tmp_path):
    theirs = random_model(family, 0, output_router_logits=True, router_aux_loss_coef=0.3)
    theirs.save_pretrained(tmp_path)
    ours, mask = models.from_pretrained(tmp_path), MASK_PAD[:2]
    batch = {"input_ids": TOKENS[:2], "attention_mask": np.int32(~mask)}
    batch["labels"] = np.where(mask, -100, TOKENS[:2])
    expected = theirs(**{name: torch.tensor(x).long() for name, x in batch.items()})
    expected.loss.backward()

    def loss(params):
        output = train.language_modelling(ours.with_params(params), batch)
        return output.loss @ output.weight / output.weight.sum(), output.extras["auxiliary_loss"]

    found, gradients = compiled(jax.value_and_grad(loss, has_aux=True))(ours.params())
    np.testing.assert_allclose(found, [expected.loss.item(), 0.3 * expected.aux_loss.item()], 1e-5)
    assert_same_gradients(ours, gradients, theirs, tmp_path)

    update(tmp_path / "config.json", output_router_logits=False)
    unasked = jax.eval_shape(train.language_modelling, models.from_pretrained(tmp_path), batch)
    assert unasked.extras is None


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        *[("Qwen3Moe", 1), ("Phi3", 0)],
        *(pytest.param(*x, marks=pytest.mark.release) for x in [("Mixtral", 1), ("Phi3", 1)]),
    ],
)
def test_a_random_model_gives_the_greedy_tokens(family, seed, tmp_path):
    """The first Phi-3's rows outgrow its first context, each at another step."""
    (theirs := random_model(family, seed)).save_pretrained(tmp_path)
    options = {"max_new_tokens": 14, "do_sample": False, "repetition_penalty": 3.0}
    rows = [TOKENS[0], TOKENS[2, 3:]]
    expected = [
        theirs.generate(torch.tensor(x[None]).long(), use_cache=False, **options)[0, -14:].tolist()
        for x in rows
    ]
    found = models.from_pretrained(tmp_path).generate(
        TOKENS[::2], 14, temperature=0, mask_pad=MASK_PAD[::2], repetition_penalty=3.0
    )
    assert found[:, -14:].tolist() == expected


def test_a_beam_search_is_refused_where_longrope_would_change_its_cache(tmp_path):
    random_model("Phi3", 0).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="LongRoPE changes its frequencies after 4"):
        models.from_pretrained(tmp_path).generate(TOKENS, 5, temperature=0, num_beams=2)


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_file_with_all_experts_in_one_tensor_loads(family, tmp_path):
    (theirs := random_model(family, 0)).save_pretrained(tmp_path / "apart")
    theirs.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert any("gate_up_proj" in x for x in load_file(tmp_path / "stacked/model.safetensors"))
    apart, stacked = (models.from_pretrained(tmp_path / x) for x in ("apart", "stacked"))
    assert_trees_equal(stacked.params(), apart.params())


def test_the_names_of_older_config_files_are_read(tmp_path):
    random_model("Qwen3Moe", 0).save_pretrained(tmp_path)
    expected = models.from_pretrained(tmp_path).config
    text = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(text.replace('"num_local_experts"', '"num_experts"'))
    assert "num_local_experts" in text
    assert models.from_pretrained(tmp_path).config == expected

    random_model("Phi3", 0).save_pretrained(tmp_path)
    expected, fields = models.from_pretrained(tmp_path).config, {"rope_theta": 10.0}
    rope = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    fields["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    del rope["rope_type"], rope["rope_theta"], rope["original_max_position_embeddings"]
    fields |= {"rope_parameters": None, "rope_scaling": rope | {"type": "su"}}
    update(tmp_path / "config.json", **fields)
    assert models.from_pretrained(tmp_path).config == expected


UP = "model.layers.0.block_sparse_moe.experts.1.w3.weight"


@pytest.mark.parametrize(
    ("family", "fields", "tensors", "message"),
    [
        ("Mixtral", {}, {UP: None}, r"lacks 'layers.0.block_sparse_moe.experts.1.w3.weight'"),
        ("Mixtral", {}, {UP: normal(2, 2)}, r"experts.1.w3.weight' has shape \(2, 2\)"),
        ("Mixtral", {"num_local_experts": 20}, {}, r"20 experts.\s+Check .*num_local_experts"),
        ("Mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1}, {}, "num_local_experts"),
        ("Mixtral", {"num_experts_per_tok": 20}, {}, "go through 20 experts"),
        ("Mixtral", {"router_aux_loss_coef": "1"}, {}, "router_aux_loss_coef is '1'"),
        ("Qwen3Moe", {"num_local_experts": 0}, {}, "num_local_experts"),
        ("Phi3", {"intermediate_size": 25}, {}, r"gate_up_proj.weight' has shape \(48, 16\)"),
        ("Phi3", {"rope_parameters": {"rope_type": "linear"}}, {}, "rope_type is 'linear'"),
        ("Phi3", {"hidden_act": "tanh"}, {}, "hidden_act"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused_by_name(family, fields, tensors, message, tmp_path):
    random_model(family, 0).save_pretrained(tmp_path)
    update(tmp_path / "config.json", **fields)
    changed = load_file(tmp_path / "model.safetensors") | tensors
    save_file({k: x for k, x in changed.items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(bj.InputError, match=message):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Phi3"])
def test_adapters_on_quantized_weights_merge_into_a_model_for_transformers(family, key, tmp_path):
    (theirs := random_model(family, 0)).save_pretrained(tmp_path / "base")
    tuned = nn.apply_lora(nn.quantize(models.from_pretrained(tmp_path / "base")), 2, key=key)
    tuned = tuned.with_params({id: normal(*x.shape) / 9 for id, x in tuned.params().items()})
    models.save_pretrained(tuned, tmp_path / "tuned")
    expected = type(theirs).from_pretrained(tmp_path / "tuned")(torch.tensor(TOKENS)).logits
    assert_near(compiled(tuned)(TOKENS), expected.detach().numpy())


@pytest.mark.release
@pytest.mark.parametrize("family", FAMILIES)
def test_it_runs_in_onnx_runtime_at_other_sizes(family, tmp_path):
    from tests.onnx.support import check_export

    random_model(family, 0, original_max_position_embeddings=5).save_pretrained(tmp_path)
    model, inputs = models.from_pretrained(tmp_path), [TOKENS, MASK_PAD]
    examples, dynamic = [x[:2, :4] for x in inputs], {0: "batch", 1: "length"}
    check_export(tmp_path / "model.onnx", model, examples, inputs, ["mask_pad"], dynamic=dynamic)
    if family != "Phi3":
        with pytest.raises(bj.InputError, match="Split"):
            jax.eval_shape(bj.onnx.load(tmp_path / "model.onnx"), *inputs)
