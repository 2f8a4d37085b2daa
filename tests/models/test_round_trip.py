"""transformers makes the same of a folder before and after burnjax has loaded and saved it."""

import json

import numpy as np
import pytest
import tokenizers
from PIL import Image

from burnjax import models, store
from burnjax.testing.assertions import compiled
from tests.helpers import downloads
from tests.models.test_families import with_fields
from tests.models.test_saving import with_tensors
from tests.models.test_transformers_parity import (
    FAMILIES,
    assert_near,
    call,
    random_model,
    torch,
    transformers,
)
from tests.models.tiny import TOKENS

pytestmark = pytest.mark.slow

WORDS = "[UNK] [PAD] [CLS] [SEP] [MASK] good bad film plot user assistant :".split()  # noqa: SIM905
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 40, 3), np.uint8))
TASKS = {
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForConditionalGeneration": None,
    "Model": "feature-extraction",
}


def write_tokenizer(folder, template=TEMPLATE, as_vocabulary=False):
    if as_vocabulary:
        (folder / "vocab.txt").write_text("\n".join(WORDS))
        (folder / "added_tokens.json").write_text('{"great": 12}')
        settings = {"tokenizer_class": "BertTokenizer", "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return
    vocabulary = {word: token for token, word in enumerate([*WORDS, "great"])}
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    own.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {"unk_token": "[UNK]", "pad_token": "[PAD]", "mask_token": "[MASK]"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, chat_template=template, **special
    ).save_pretrained(folder)


def write_folder(family, seed, folder):
    """Draw a model of transformers, and all that may come with it."""
    rng, model = np.random.default_rng([seed, *family.encode()]), random_model(family, seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    if type(model).__name__.endswith(("BertModel", "bertaModel")):  # With its pooler.
        model = type(model)(model.config)
    model.config.id2label = {0: "no", 1: pick("maybe", "no"), 2: "yes"}
    model.config.problem_type = pick(None, "multi_label_classification", "regression")
    model.config.own_field = [seed]
    if model.can_generate():
        model.config.eos_token_id = pick(None, 3)
        options = {
            "eos_token_id": pick(3, [3, 7]),
            "max_new_tokens": pick(4, 6),
            "use_cache": False,
        }
        options |= pick(
            {"repetition_penalty": 2.0}, {"do_sample": True, "top_k": 3}, {"num_beams": 2}
        )
        model.generation_config.update(**options)
    model.to(pick(torch.float32, torch.bfloat16))
    model.save_pretrained(
        folder, max_shard_size=pick("1GB", "8KB") if family != "ResNet" else "1GB"
    )
    if family in ("ViT", "ResNet"):
        size = {"height": 12, "width": 12}
        transformers.ViTImageProcessor(size=size, image_mean=pick(0.2, 0.4)).save_pretrained(folder)
    else:
        template = pick(TEMPLATE, {"default": TEMPLATE, "short": "{{ messages[0].content }}"})
        write_tokenizer(folder, template, as_vocabulary="Bert" in family and seed % 2)
    return type(model)


def behaviour(cls, folder):
    """Return all that a user of transformers sees."""
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    task = next(task for end, task in TASKS.items() if cls.__name__.endswith(end))
    seen = {"report": report, "config": model.config.to_dict() | {"_name_or_path": None}}
    torch.manual_seed(0)
    if task == "image-classification":
        return seen | {"pipeline": transformers.pipeline(task, str(folder))(IMAGE)}
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(folder), "great [MASK] film"
    seen |= {"ids": tokenizer(text).input_ids, "templates": tokenizer.chat_template}
    seen["chat"] = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], tokenize=False
    )
    tokens = torch.tensor(TOKENS).long()
    outputs = model(tokens, **{"decoder_input_ids": tokens} if task is None else {})
    seen |= {name: x.tolist() for name, x in outputs.items() if isinstance(x, torch.Tensor)}
    if model.can_generate():
        seen["generated"] = tokenizer.batch_decode(model.generate(tokens))
    return seen | {"pipeline": task and transformers.pipeline(task, str(folder))(text)}


@pytest.mark.parametrize(
    ("family", "seed"), [(name, seed) for name in FAMILIES for seed in range(FAMILIES[name])]
)
def test_transformers_sees_no_difference(family, seed, tmp_path):
    cls = write_folder(family, seed, first := tmp_path / "first")
    models.save_pretrained(models.from_pretrained(first), second := tmp_path / "second")
    assert behaviour(cls, second) == behaviour(cls, first)


@pytest.mark.parametrize(
    ("family", "seed", "head"),
    [
        ("Llama", 0, "lm_head.weight"),
        ("GPT2", 0, "lm_head.weight"),
        ("T5", 0, "lm_head.weight"),
        ("Bert", 0, "cls.predictions.decoder.weight"),
        ("Roberta", 0, "lm_head.decoder.weight"),
        ("DistilBert", 0, "vocab_projector.weight"),
    ],
)
def test_a_separately_trained_head_wins_over_a_config_that_says_tied(family, seed, head, tmp_path):
    (theirs := random_model(family, seed)).save_pretrained(first := tmp_path / "first")
    with_fields(first, tie_word_embeddings=True)
    with_tensors(first, {head: np.random.default_rng(0).standard_normal((13, 16), np.float32)})
    models.save_pretrained(ours := models.from_pretrained(first), second := tmp_path / "second")
    inputs, mask_pad = [TOKENS] * (1 + (family == "T5")), np.zeros(TOKENS.shape, bool)
    expected, again = (
        call(type(theirs).from_pretrained(x), inputs, mask_pad) for x in (first, second)
    )
    assert not torch.equal(expected, call(theirs, inputs, mask_pad))
    assert torch.equal(again, expected)
    assert_near(compiled(ours)(*inputs), expected.detach().numpy())
    assert json.loads((second / "config.json").read_text())["tie_word_embeddings"] is False


def test_shards_of_pytorch_load(tmp_path):
    (theirs := random_model("Llama", 0)).save_pretrained(tmp_path)
    expected, tensors = models.from_pretrained(tmp_path).into_record(), theirs.state_dict()
    (tmp_path / "model.safetensors").unlink()
    homes = {x: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, x in enumerate(tensors)}
    for shard in set(homes.values()):
        torch.save({x: tensors[x] for x in tensors if homes[x] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    np.testing.assert_equal(models.from_pretrained(tmp_path).into_record(), expected)


@downloads
@pytest.mark.parametrize(
    ("name", "task", "example"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction", "A good film."),
        ("distilbert/distilgpt2", "text-generation", "A good film"),
        ("timm/resnet18.a1_in1k", "image-classification", IMAGE),
    ],
)
def test_a_model_of_the_hub_comes_back(name, task, example, tmp_path):
    models.save_pretrained(models.from_pretrained(name), tmp_path)
    seen = []
    for source in (name, str(tmp_path)):
        pipeline = transformers.pipeline(task, source)
        torch.manual_seed(0)
        seen.append((pipeline(example), pipeline.model.config.id2label))
    assert seen[0] == seen[1]
    if "MiniLM" in name:
        assert "pooler.dense.weight" in store.read(tmp_path / "model.safetensors")
        assert (tmp_path / "1_Pooling/config.json").exists()
