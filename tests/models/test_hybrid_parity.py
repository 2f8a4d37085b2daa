"""Qwen3.5 and Gemma 3 against transformers: tiny random models over drawn options."""

import json

import jax
import numpy as np
import pytest

from burnjax import models, store
from burnjax.testing.assertions import compiled
from tests.helpers import normal
from tests.models.hub import update
from tests.models.test_peft import assert_peft_agrees, trained, trained_in_peft

torch = pytest.importorskip("torch", reason="Needs PyTorch. Install burnjax[torch].")
transformers = pytest.importorskip("transformers", reason="Needs transformers.")

from tests.models.test_transformers_parity import ROPES, assert_near, call  # noqa: E402

pytestmark = pytest.mark.slow

FAMILIES = ["Qwen3_5", "Gemma3"]
HEADS = ["ForCausalLM", "TextModel", "TextForSequenceClassification"]
TOKENS = np.random.default_rng(0).integers(2, 13, (3, 70), np.int32)  # More than one chunk.
MASK_PAD = np.stack([np.zeros(70, bool), np.arange(70) >= 41, np.arange(70) < 9])
TOWERS = {
    "Qwen3_5": {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "patch_size": 2}
    | {"num_position_embeddings": 4},
    "Gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4, "patch_size": 2},
}


def options_of(family, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    other = "linear_attention" if family == "Qwen3_5" else "sliding_attention"
    rope = ROPES[[0, 3, 1, 4][seed % 4]] | {"rope_theta": pick(10.0, 1e4)}
    options = {
        "vocab_size": 13,
        "pad_token_id": 1,
        "bos_token_id": None,
        "eos_token_id": None,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "max_position_embeddings": 256,
        "num_attention_heads": pick(2, 4),
        "num_key_value_heads": pick(1, 2),
        "tie_word_embeddings": seed % 2 == 0,
        "attention_bias": pick(True, False),
        "rms_norm_eps": pick(1e-6, 1e-2),
        "layer_types": [other, "full_attention"][:: pick(1, -1)],
    }
    if family == "Qwen3_5":
        return options | {
            "rope_parameters": rope | {"partial_rotary_factor": pick(0.5, 0.75, 1.0)},
            "linear_num_key_heads": pick(1, 2),
            "linear_num_value_heads": pick(2, 4),
            "linear_key_head_dim": pick(4, 6),
            "linear_value_head_dim": pick(4, 5),
            "linear_conv_kernel_dim": pick(2, 4),
        }
    local = {"rope_type": "default", "rope_theta": pick(5.0, 1e4)}
    return options | {
        "rope_parameters": {"full_attention": rope, "sliding_attention": local},
        "hidden_activation": pick("gelu_pytorch_tanh", "silu"),
        "query_pre_attn_scalar": pick(3, 8),
        "sliding_window": pick(2, 5),
    }


def randomized(name, config, seed):
    torch.manual_seed(seed)
    model = getattr(transformers, name)(config).eval()
    for id, tensor in model.state_dict().items():
        # With these, a state lasts for some tens of steps.
        tensor.normal_(-2 if id.endswith(("A_log", "dt_bias")) else 0, 0.3)
    return model


def text_model(family, seed, head="ForCausalLM"):
    config = getattr(transformers, f"{family}TextConfig")(**options_of(family, seed), num_labels=3)
    return randomized(family + head, config, seed)


def with_tower(family, seed):
    text = options_of(family, seed)
    if family == "Qwen3_5":
        text["rope_parameters"] |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    config = getattr(transformers, f"{family}Config")(
        text_config=text,
        vision_config=TOWERS[family] | {"hidden_size": 8, "intermediate_size": 8},
        tie_word_embeddings=seed % 2 == 0,
        **{"mm_tokens_per_image": 4} if family == "Gemma3" else {},
    )
    return randomized(f"{family}ForConditionalGeneration", config, seed)


def loaded_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert not report["missing_keys"]
    return model


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.release) for x in range(1, 8))]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_matches_and_goes_back(family, seed, tmp_path):
    (theirs := text_model(family, seed, HEADS[-seed % 3])).save_pretrained(tmp_path / "theirs")
    ours, tokens = models.from_pretrained(tmp_path / "theirs"), np.where(MASK_PAD, 1, TOKENS)
    expected = call(theirs, [tokens], MASK_PAD)
    counts = ~MASK_PAD[..., None] if expected.ndim == 3 else True
    cotangent = normal(*expected.shape, seed=1) * counts
    expected.backward(torch.tensor(cotangent))

    @compiled
    def both(model):
        output, back = jax.vjp(
            lambda x: model.with_params(x)(tokens, mask_pad=MASK_PAD), model.params()
        )
        return output, model.with_params(*back(cotangent))

    output, gradients = both(ours)
    assert_near(output * counts, expected.detach().numpy() * counts)

    models.save_pretrained(ours, tmp_path / "ours")
    back = loaded_whole(type(theirs), tmp_path / "ours")
    assert torch.equal(call(back, [tokens], MASK_PAD), expected)

    models.save_pretrained(gradients, tmp_path / "gradients")
    found = store.read(tmp_path / "gradients" / "model.safetensors")
    wanted = {name: x.grad.numpy() for name, x in theirs.named_parameters()}
    assert found.keys() == wanted.keys()
    largest = max(abs(x).max() for x in wanted.values())
    for name, array in wanted.items():
        assert_near(found[name], array, name, floor=largest / 100)


@pytest.mark.parametrize("seed", [1, pytest.param(5, marks=pytest.mark.release)])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_match(family, seed, tmp_path):
    (theirs := text_model(family, seed)).save_pretrained(tmp_path)
    tokens, mask_pad = TOKENS[::2, :40], MASK_PAD[::2, :40]
    given = {"input_ids": torch.tensor(tokens).long(), "attention_mask": torch.tensor(~mask_pad)}
    expected = theirs.generate(**given, max_new_tokens=12, do_sample=False)
    assert len(expected[:, 40:].unique()) > 2
    found = models.from_pretrained(tmp_path).generate(tokens, 12, mask_pad=mask_pad)
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_from_a_config_loads_in_transformers(family, key, tmp_path):
    config = getattr(models, family.replace("_", "") + "Config")
    sizes = {"d_model": 16, "d_ff": 8, "n_heads": 2, "n_layers": 2, "full_attention_interval": 2}
    models.save_pretrained(ours := config(13, **sizes).init(key), tmp_path)
    theirs = loaded_whole(transformers.AutoModelForCausalLM, tmp_path)
    assert_near(compiled(ours)(TOKENS), call(theirs, [TOKENS], MASK_PAD & False).detach().numpy())


@pytest.mark.parametrize(("seed", "is_original_format"), [(0, True), (1, True), (1, False)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_vision_tower_is_left_aside_and_written_back(family, seed, is_original_format, tmp_path):
    theirs = with_tower(family, seed)
    theirs.save_pretrained(tmp_path / "theirs", save_original_format=is_original_format)
    ours = models.from_pretrained(tmp_path / "theirs")
    expected = theirs(torch.tensor(TOKENS[:1, :9]).long()).logits
    assert_near(compiled(ours)(TOKENS[:1, :9]), expected.detach().numpy())

    models.save_pretrained(ours, tmp_path / "ours")
    back = loaded_whole(type(theirs), tmp_path / "ours")
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours, theirs = (
        json.loads((tmp_path / x / "config.json").read_text()) for x in ("ours", "theirs")
    )
    assert ours == theirs


@pytest.mark.release
@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_tower_stays_under_another_head(family, head, tmp_path):
    (theirs := with_tower(family, 0)).save_pretrained(tmp_path / "theirs")
    options = {"head": "none"} if head == "Model" else {"num_labels": 3}
    ours = models.from_pretrained(tmp_path / "theirs", **options)
    ours = ours.replace(config=ours.config.replace(attention_dropout=0.25))
    models.save_pretrained(ours, tmp_path / "ours")
    back = loaded_whole(getattr(transformers, family + head), tmp_path / "ours")
    assert back.config.architectures == [family + head]
    assert (back.config.text_config.attention_dropout, ours.config.pad_token) == (0.25, 1)
    assert back.config.text_config.rope_parameters == theirs.config.text_config.rope_parameters
    torch.testing.assert_close(back.base_model.state_dict(), theirs.model.state_dict())
    expected = back(input_ids=torch.tensor(TOKENS[:1, :9]).long())[0]
    assert_near(compiled(ours)(TOKENS[:1, :9]), expected.detach().numpy())

    back.save_pretrained(tmp_path / "again")
    again = models.from_pretrained(tmp_path / "again")
    np.testing.assert_equal(again.into_record(), ours.into_record())


def test_gemmas_older_fields_mean_the_same(tmp_path):
    text_model("Gemma3", 0).save_pretrained(tmp_path)
    fields = json.loads((path := tmp_path / "config.json").read_text())
    gone = ("layer_types", "rope_parameters", "_sliding_window_pattern", "query_pre_attn_scalar")
    path.write_text(json.dumps({name: x for name, x in fields.items() if name not in gone}))
    scaling = {"rope_type": "linear", "factor": 8.0}
    update(path, sliding_window_pattern=2, rope_scaling=scaling, rope_local_base_freq=7.0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = call(theirs, [TOKENS], MASK_PAD & False).detach().numpy()
    assert_near(compiled(models.from_pretrained(tmp_path))(TOKENS), expected)


@pytest.mark.release
@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_beside_a_tower_go_both_ways(family, kind, recwarn, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    with_tower(family, 1).save_pretrained("base")
    load = getattr(transformers, kind).from_pretrained
    targets = r".*(?:language_model|model)\.layers\.\d+\.\w+\.\w*proj\w*"
    theirs = trained_in_peft(peft, load("base"), target_modules=targets, task_type="CAUSAL_LM")
    expected = theirs.eval()(input_ids=torch.tensor(TOKENS[:1, :9]).long()).logits
    found = compiled(models.from_pretrained("adapter"))(TOKENS[:1, :9])
    assert_near(found, expected.detach().numpy())

    model = trained(models.from_pretrained("base"), pattern="blocks.*")
    if (family, kind) == ("Qwen3_5", "AutoModelForCausalLM"):  # It has no tower, and other names.
        with pytest.raises(ValueError, match="not found in the base model"):
            assert_peft_agrees(peft, recwarn, model, "llama", load("base"))
    else:
        assert_peft_agrees(peft, recwarn, model, "llama", load("base"))
