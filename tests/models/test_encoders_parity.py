"""ModernBERT, DINOv2, CLIP and SigLIP against transformers: random models, and real ones."""

import jax
import numpy as np
import pytest

from burnjax import data, models, train
from burnjax.testing.assertions import compiled
from tests.helpers import downloads, normal
from tests.models.test_transformers_parity import TEXTS, assert_near, torch, transformers
from tests.models.tiny import MASK_PAD, TOKENS

pytestmark = pytest.mark.slow

ACTIVATIONS = ["gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu"]


def options_of(family, seed):
    """Return the name of a class of transformers, and its config. Seeds take heads in turn."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def flags(*names):
        return {name: (seed + at) % 3 != 0 for at, name in enumerate(names)}

    def encoder(**more):
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
        return sizes | {"num_attention_heads": pick(2, 4)} | more

    def tower(**more):
        return encoder(hidden_act=pick(*ACTIVATIONS), layer_norm_eps=pick(1e-6, 1e-2), **more)

    tokens = {"vocab_size": 14, "pad_token_id": 1, "bos_token_id": None}
    if family == "ModernBert":
        heads = ["ForMaskedLM", "Model", "ForSequenceClassification", "ForTokenClassification"]
        options = encoder(num_hidden_layers=3, num_labels=3, norm_eps=pick(1e-5, 1e-2), **tokens)
        options |= dict.fromkeys(["eos_token_id", "cls_token_id", "sep_token_id"])
        options |= flags(
            *(f"{x}_bias" for x in ("decoder", "attention", "mlp", "norm", "classifier"))
        )
        return family + heads[seed % 4], options | {
            "hidden_activation": pick(*ACTIVATIONS),
            "classifier_activation": pick(*ACTIVATIONS),
            "classifier_pooling": "mean" if seed < 4 else "cls",
            "tie_word_embeddings": seed < 4,
            "local_attention": pick(2, 5),
            "global_attn_every_n_layers": pick(2, 3),
            "global_rope_theta": pick(10.0, 1e5),
            "local_rope_theta": pick(3.0, 100.0),
        }
    if family == "Dinov2":
        options = tower(image_size=12, patch_size=pick(3, 4), mlp_ratio=pick(2, 3), num_labels=3)
        options |= flags("use_swiglu_ffn", "qkv_bias") | {"use_mask_token": False}
        return family + ["Model", "ForImageClassification"][seed % 2], options
    text = tower(max_position_embeddings=9, eos_token_id=[13, 2][seed % 2], **tokens)
    vision = tower(image_size=12, patch_size=pick(4, 5), hidden_size=8, num_hidden_layers=1)
    text |= {"projection_size": 8} if family == "Siglip" else {}
    return f"{family}Model", {"text_config": text, "vision_config": vision, "projection_dim": 6}


def random_model(family, seed):
    name, options = options_of(family, seed)
    torch.manual_seed(seed)
    model = getattr(transformers, name)(getattr(transformers, f"{family}Config")(**options)).eval()
    for name, tensor in model.state_dict().items():
        is_gain = tensor.ndim == 1 and name.endswith(("weight", "lambda1"))
        tensor.uniform_(0.5, 1.5) if is_gain else tensor.normal_(0, 0.3)
    return model


def inputs_of(family, seed):
    """Return transformers' batch."""
    if family == "Dinov2":
        return {"pixel_values": normal(2, 3, *[(12, 12), (22, 9), (8, 8)][seed % 3])}
    if family == "ModernBert":
        # transformers reads the class token at step 0, even if that is padding.
        mask_pad = MASK_PAD[:2] if seed == 6 else MASK_PAD
        return {"input_ids": TOKENS[: len(mask_pad)], "attention_mask": 1 - mask_pad}
    mask_pad = np.arange(7) >= np.array([[7], [4], [2]])
    tokens = np.where(np.roll(mask_pad, -1, 1) | (np.arange(7) == 6), 13, TOKENS)
    batch = {"pixel_values": normal(3, 3, 12, 12), "input_ids": tokens}
    return batch | ({"attention_mask": 1 - mask_pad} if seed else {})


def call_theirs(model, batch, **options):
    output = model(**{name: torch.tensor(x) for name, x in batch.items()}, **options)
    names = ("loss", "logits_per_image", "logits", "pooler_output", "last_hidden_state")
    return next(output[name] for name in names if name in output)


def call_ours(model, batch):
    masks = {"mask_pad": batch["attention_mask"] == 0} if "attention_mask" in batch else {}
    return model(*(batch[x] for x in ("pixel_values", "input_ids") if x in batch), **masks)


FAMILIES = {"ModernBert": 7, "Dinov2": 3, "CLIP": 3, "Siglip": 2}


@pytest.mark.parametrize(
    ("family", "seed"), [(name, seed) for name in FAMILIES for seed in range(FAMILIES[name])]
)
def test_a_random_model_matches_and_goes_back(family, seed, tmp_path):
    (theirs := random_model(family, seed)).save_pretrained(tmp_path / "theirs")
    ours, batch = models.from_pretrained(tmp_path / "theirs"), inputs_of(family, seed)
    expected = call_theirs(theirs, batch)
    counts = batch["attention_mask"][..., None] == 1 if expected.ndim == 3 else True
    cotangent = normal(*expected.shape, seed=1) * counts
    expected.backward(torch.tensor(cotangent))

    @compiled
    def both(model):
        output, back = jax.vjp(lambda x: call_ours(model.with_params(x), batch), model.params())
        return output, model.with_params(*back(cotangent))

    output, gradients = both(ours)
    assert_near(output * counts, expected.detach().numpy() * counts)

    # Without its origin, the config.json is burnjax's own.
    for name, model in [("ours", ours), ("bare", ours.replace(origin=None))]:
        models.save_pretrained(model, tmp_path / name)
        back, report = type(theirs).from_pretrained(tmp_path / name, output_loading_info=True)
        assert not report["unexpected_keys"]
        assert not report["missing_keys"]
        assert torch.equal(call_theirs(back, batch), expected)

    # transformers writes its gradients as weights, which lines up their names and layouts.
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "theirs")
    wanted = models.from_pretrained(tmp_path / "theirs").params()
    largest = max(float(abs(np.asarray(x)).max()) for x in wanted.values())
    for id, array in wanted.items():
        assert_near(gradients.params()[id], np.asarray(array), id, floor=largest / 100)


@pytest.mark.parametrize(("family", "loss"), [("CLIP", "clip"), ("Siglip", "siglip")])
def test_the_loss_of_distinct_pairs_is_that_of_transformers(family, loss, tmp_path):
    (theirs := random_model(family, 1)).save_pretrained(tmp_path)
    batch = inputs_of(family, 1)
    found = compiled(getattr(train, loss))(models.from_pretrained(tmp_path), batch).loss.mean()
    assert_near(found, call_theirs(theirs, batch, return_loss=True).detach().numpy())


# It has more tokens than ModernBERT's local window. On a sentence repeated eight times, the float32
# logits of transformers are themselves over 1e-3 from its float64 ones.
LONG_TEXT = """The ferry left before dawn, with a cargo of oranges, two tractors and the only
dentist. By noon the wind had turned, and the captain chose the longer route behind the cliffs. Most
passengers slept. A girl in the stern counted gulls, lost track at ninety, and began to draw the
lighthouse instead, while her grandfather explained to nobody in particular how the harbour had been
built, what the stone had cost, and why the first wall fell into the sea during a quiet night in
March. They arrived four hours late, to rain, a brass band and a queue of people with toothache."""


@downloads
@pytest.mark.parametrize(
    "name",
    ["answerdotai/ModernBERT-base", "facebook/dinov2-small", "google/siglip-base-patch16-224"],
)
def test_a_model_of_the_hub_matches(name):
    from PIL import Image

    ours, config = models.from_pretrained(name), transformers.AutoConfig.from_pretrained(name)
    theirs = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype="float32")
    batch = {}
    if not isinstance(ours, models.ModernBert):
        noise = np.random.default_rng(0).integers(0, 256, (2, 30, 41, 3), np.uint8)
        images = [Image.fromarray(x).resize((410, 300)) for x in noise]
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        batch["pixel_values"] = data.load_image_processor(name)(images)
        expected = processor(images, return_tensors="np").pixel_values
        np.testing.assert_allclose(batch["pixel_values"], expected, atol=1e-6)
    if isinstance(ours, models.Siglip):
        tokenizer = data.load_tokenizer(name)
        batch["input_ids"] = tokenizer.encode_padded(TEXTS, 64)
        assert tokenizer.decode(tokenizer.encode("Cats, and/or <dogs>!")[:-1]) == "cats andor dogs"
    elif isinstance(ours, models.ModernBert):
        texts = [TEXTS[0], LONG_TEXT]
        batch = dict(
            transformers.AutoTokenizer.from_pretrained(name)(
                texts, padding=True, return_tensors="np"
            )
        )
    found = np.asarray(compiled(call_ours)(ours, batch))
    with torch.no_grad():
        expected = call_theirs(theirs, batch).numpy()
    real = batch["attention_mask"] == 1 if found.ndim == 3 else ...
    print(f"{name}: off by {abs(found - expected)[real].max():.1e}")
    np.testing.assert_allclose(found[real], expected[real], rtol=0, atol=1e-3)
