"""Against transformers: tiny random models over drawn options, and real ones from the Hub."""

import jax
import numpy as np
import pytest

from burnjax import models, nn, store
from burnjax.models import family as family_module
from burnjax.testing.assertions import compiled
from tests.helpers import downloads, normal
from tests.models.tiny import MASK_PAD, TOKENS

torch = pytest.importorskip("torch", reason="Needs PyTorch. Install burnjax[torch].")
transformers = pytest.importorskip("transformers", reason="Needs transformers.")
pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
ACTIVATIONS = ["gelu", "gelu_new", "relu", "silu"]
CLASSIFIERS = ["ForSequenceClassification", "ForTokenClassification"]
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 4},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.1, "high_freq_factor": 0.6}
    | {"original_max_position_embeddings": 3},
]


def options_of(family, seed):
    """Return the name of a class of transformers, and its config. Seeds take heads in turn."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def head(*heads):
        return family + heads[seed % len(heads)]

    common = SIZES | {"num_attention_heads": pick(2, 4), "hidden_act": pick(*ACTIVATIONS)}
    tokens = {"vocab_size": 13, "num_labels": 3, "pad_token_id": 1, "bos_token_id": None}
    tokens["eos_token_id"] = None
    if family in ("Bert", "Roberta", "XLMRoberta"):
        more = {"layer_norm_eps": pick(1e-12, 1e-2), "max_position_embeddings": 12}
        return head("ForMaskedLM", "Model", *CLASSIFIERS), common | tokens | more
    if family == "DistilBert":
        sizes = {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": pick(2, 4)}
        more = {"activation": pick("gelu", "relu"), "sinusoidal_pos_embds": False}
        return head("ForMaskedLM", "Model", *CLASSIFIERS), sizes | tokens | more
    if family == "ViT":
        more = {"image_size": 12, "patch_size": pick(4, 5), "qkv_bias": pick(True, False)}
        return "ViTForImageClassification", common | more | {"num_labels": 3}
    if family == "ResNet":
        more = {"depths": [2] * 4, "hidden_sizes": [4, 8, 16, 32], "layer_type": "basic"}
        if seed % 2:
            more = {"depths": [3, 4, 6, 3], "hidden_sizes": [16, 32, 64, 128]}
        return "ResNetForImageClassification", more | {"embedding_size": 4, "num_labels": 3}
    if family == "GPT2":
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": pick(2, 4), "n_inner": pick(None, 24)}
        return head("LMHeadModel", *CLASSIFIERS), sizes | tokens
    if family == "T5":
        sizes = {"d_model": 16, "d_ff": 24, "d_kv": pick(4, 6), "num_heads": 2, "num_layers": 2}
        return "T5ForConditionalGeneration", sizes | tokens | {
            "num_decoder_layers": pick(1, 3),
            "feed_forward_proj": ["relu", "gated-gelu", "gated-silu"][seed % 3],
            "tie_word_embeddings": seed % 2 == 0,
            "relative_attention_num_buckets": 8,
            "relative_attention_max_distance": pick(5, 20),
            "decoder_start_token_id": 0,
        }
    more = {"num_key_value_heads": pick(1, 2), "tie_word_embeddings": pick(True, False)}
    more |= {"rope_parameters": ROPES[seed % 5] | {"rope_theta": pick(10.0, 1e4)}}
    more |= {"max_position_embeddings": 4 if seed % 5 == 2 else 256, "head_dim": 8}
    more |= {
        "Llama": {"attention_bias": pick(True, False), "mlp_bias": pick(True, False)},
        "Granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.8},
        "Mistral": {"sliding_window": pick(None, 2, 3)},
        "Qwen2": {"use_sliding_window": seed < 3, "sliding_window": 3, "max_window_layers": 1},
        "Qwen3": {"use_sliding_window": seed % 2 == 0, "sliding_window": 3, "max_window_layers": 1}
        | {"attention_bias": seed in (1, 4)},
    }[family]
    return head("ForCausalLM", "Model", *CLASSIFIERS), common | tokens | more


def random_model(family, seed):
    name, options = options_of(family, seed)
    torch.manual_seed(seed)
    extra = {"add_pooling_layer": False} if name.endswith(("BertModel", "bertaModel")) else {}
    config = getattr(transformers, f"{family}Config")(**options)
    model = getattr(transformers, name)(config, **{} if "Distil" in name else extra).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            is_gain = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
            tensor.uniform_(0.5, 1.5) if is_gain else tensor.normal_(0, 0.2)
    return model


def call(model, inputs, mask_pad):
    names = ["input_ids", "decoder_input_ids"] if mask_pad is not None else ["pixel_values"]
    given = {name: torch.tensor(x) for name, x in zip(names, inputs, strict=False)}
    mask = {} if mask_pad is None else {"attention_mask": torch.tensor(~mask_pad).long()}
    return model(**given, **mask)[0]


def assert_near(actual, expected, name="", tolerance=1e-4, floor=0.0):
    limit = tolerance * max(abs(expected).max(), floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, err_msg=name)


FAMILIES = {"Bert": 4, "Roberta": 4, "XLMRoberta": 2, "DistilBert": 4, "ViT": 2, "ResNet": 2}
FAMILIES |= {"Llama": 5, "Mistral": 4, "Qwen2": 4, "Qwen3": 5, "T5": 3, "GPT2": 3}


@pytest.mark.parametrize(
    ("family", "seed"), [(name, seed) for name in FAMILIES for seed in range(FAMILIES[name])]
)
def test_a_random_model_matches_and_goes_back(family, seed, tmp_path):
    theirs = random_model(family, seed)
    theirs.save_pretrained(tmp_path / "theirs")
    ours, mask_pad = models.from_pretrained(tmp_path / "theirs"), None
    inputs = [normal(2, 3, *(12, 12) if family == "ViT" else (40, 36))]
    if family not in ("ViT", "ResNet"):
        # With learned positions, transformers leaves it to its caller to skip padding on the left.
        mask_pad = MASK_PAD[:2] if "bert" in family.lower() or family == "GPT2" else MASK_PAD
        tokens = np.where(mask_pad, 1, TOKENS[: len(mask_pad)])
        inputs = [tokens, *[TOKENS[:, :5]] * (family == "T5")]
        if getattr(theirs.config, "rope_parameters", {}).get("rope_type") == "dynamic":
            # transformers scales every row by the batch's width, and burnjax by the row's length.
            mask_pad, inputs = np.zeros_like(mask_pad), [TOKENS]
    expected = call(theirs, inputs, mask_pad)
    has_padding = expected.ndim == 3 and family != "T5"
    counts = ~mask_pad[..., None] if has_padding else True
    cotangent = normal(*expected.shape, seed=1) * counts
    expected.backward(torch.tensor(cotangent))

    @compiled
    def both(model):
        masks = {} if mask_pad is None else {"mask_pad": mask_pad}
        output, back = jax.vjp(lambda x: model.with_params(x)(*inputs, **masks), model.params())
        return output, model.with_params(*back(cotangent))

    output, gradients = both(ours)
    assert_near(output * counts, expected.detach().numpy() * counts)

    models.save_pretrained(ours, tmp_path / "ours")
    back, report = type(theirs).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not report["unexpected_keys"]
    assert not [name for name in report["missing_keys"] if "pooler" not in name]
    assert torch.equal(call(back, inputs, mask_pad), expected)

    # Each side writes its gradients as weights, which lines up their names and layouts.
    models.save_pretrained(gradients, tmp_path / "gradients")
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "theirs")
    found, wanted = (
        models.from_pretrained(tmp_path / name).params() for name in ("gradients", "theirs")
    )
    largest = max(float(abs(np.asarray(x)).max()) for x in wanted.values())
    for id, array in wanted.items():
        assert_near(found[id], np.asarray(array), id, floor=largest / 100)


@pytest.mark.parametrize(
    ("family", "seed"), [("Mistral", 4), ("Qwen2", 0), ("Qwen3", 4), ("T5", 1), ("GPT2", 0)]
)
def test_a_random_model_gives_the_greedy_tokens(family, seed, tmp_path):
    (theirs := random_model(family, seed)).save_pretrained(tmp_path)
    tokens, mask_pad = TOKENS[::2], MASK_PAD[::2]
    expected = theirs.generate(
        torch.tensor(np.where(mask_pad, tokens[:, -1:], tokens)).long(),
        attention_mask=torch.tensor(~mask_pad).long(),
        max_new_tokens=12,
        do_sample=False,
        repetition_penalty=3.0,
        use_cache=False,
    )
    options = {"temperature": 0, "mask_pad": mask_pad, "repetition_penalty": 3.0}
    found = models.from_pretrained(tmp_path).generate(tokens, 12, **options)
    assert found[:, -12:].tolist() == expected[:, -12:].tolist()


class Granite(models.Llama):
    def input_embeddings(self, tokens, positions):
        return self.config.embedding_scale * super().input_embeddings(tokens, positions)


class GraniteConfig(models.LlamaConfig):
    model_class = Granite
    embedding_scale: float = 1.0
    attention_scale: float = 1.0

    def block_config(self, number):
        block = super().block_config(number)
        return block.replace(attention=block.attention.replace(scale=self.attention_scale))


class GraniteFamily(models.LlamaFamily):
    model_type, config_class = "granite", GraniteConfig
    architectures = models.LlamaFamily.architectures_of("Granite")
    fields = models.LlamaFamily.fields | {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention_scale",
    }
    fixed = models.LlamaFamily.fixed | {"logits_scaling": 1, "residual_multiplier": 1}


def test_a_family_from_outside_matches_generates_and_goes_back(tmp_path, monkeypatch):
    monkeypatch.setitem(family_module.FAMILIES, "granite", None)  # To be removed afterwards.
    models.register_family(GraniteFamily)
    (theirs := random_model("Granite", 0)).save_pretrained(tmp_path / "theirs")
    ours, tokens = models.from_pretrained(tmp_path / "theirs"), torch.tensor(TOKENS).long()
    expected = theirs(tokens).logits
    assert_near(compiled(ours)(TOKENS), expected.detach().numpy())
    written = theirs.generate(tokens, max_new_tokens=6, do_sample=False)
    assert ours.generate(TOKENS, 6, temperature=0).tolist() == written.tolist()
    models.save_pretrained(ours, tmp_path / "ours")
    assert torch.equal(type(theirs).from_pretrained(tmp_path / "ours")(tokens).logits, expected)


@pytest.mark.parametrize("bidirectional", [True, False])
def test_each_distance_falls_in_t5s_bucket(bidirectional, key):
    ours = nn.RelativePositionBiasConfig(1, bidirectional=bidirectional).init(key)
    ours = ours.with_params({"table.weight": np.arange(32, dtype=np.float32)[:, None]})
    bucket_of = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = bucket_of(torch.arange(601) - 300, bidirectional)
    assert ours(np.array([300]), np.arange(601))[0, 0].tolist() == expected.tolist()


TEXTS = ["The capital of France is", "translate English to German: I like this film a great deal."]


@downloads
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google/vit-base-patch16-224",
        "microsoft/resnet-50",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google/flan-t5-small",
    ],
)
def test_a_model_of_the_hub_matches(name):
    ours, config = models.from_pretrained(name), transformers.AutoConfig.from_pretrained(name)
    theirs = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype="float32")
    inputs, mask_pad, masks = [normal(2, 3, 224, 224)], None, {}
    if theirs.main_input_name == "input_ids":
        side = "left" if isinstance(ours, models.Llama) else "right"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
        tokens, mask_pad = batch.input_ids.numpy(), batch.attention_mask.numpy() == 0
        inputs, masks = (
            [tokens, *[tokens[:, :4]] * isinstance(ours, models.T5)],
            {"mask_pad": mask_pad},
        )
        assert mask_pad.any()
    found = np.asarray(compiled(type(ours).forward)(ours, *inputs, **masks))
    expected = call(theirs, inputs, mask_pad).detach().numpy()
    real = ~mask_pad if found.ndim == 3 and len(inputs) == 1 else ...
    print(f"{name}: off by {abs(found - expected)[real].max():.1e}")
    np.testing.assert_allclose(found[real], expected[real], rtol=0, atol=1e-3)
    if hasattr(ours, "generate"):
        stops = ours.config.stop_tokens
        greedy = theirs.generate(**batch, max_new_tokens=20, do_sample=False, pad_token_id=stops[0])
        greedy = greedy[:, isinstance(ours, models.T5) :].tolist()
        found = ours.generate(tokens, 20, temperature=0, stop_tokens=stops, **masks)
        assert found[:, : len(greedy[0])].tolist() == greedy


def test_a_file_without_the_prefix_or_with_old_norm_names_loads(tmp_path):
    (theirs := random_model("Bert", 0)).save_pretrained(tmp_path)
    expected = models.from_pretrained(tmp_path).into_record()
    (tmp_path / "model.safetensors").unlink()
    renames = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    tensors = theirs.state_dict()
    for new, old in renames.items():
        tensors = {name.replace(new, old).removeprefix("bert."): x for name, x in tensors.items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert any(name.endswith("gamma") for name in store.read(tmp_path / "pytorch_model.bin"))
    np.testing.assert_equal(models.from_pretrained(tmp_path).into_record(), expected)
