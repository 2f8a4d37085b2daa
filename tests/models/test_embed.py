"""`embed`, and the folders of sentence-transformers."""

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import data, models, nn, store
from burnjax.models.pooling import pooled
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_equal, downloads, normal
from tests.models.encoders import tiny, write_json, write_modules
from tests.models.tiny import MASK_PAD, TOKENS

DEFINITIONS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}
MEAN = ("Pooling", {"pooling_mode_mean_tokens": True})
DENSE = {"in_features": 16, "out_features": 5, "bias": True}


def by_definition(hidden, mode, mask_pad=MASK_PAD):
    pairs = zip(np.asarray(hidden), mask_pad, strict=True)
    return np.stack([DEFINITIONS[mode](row[~is_padding]) for row, is_padding in pairs])


@compiled
def hidden_and_embedded(model):
    return model.features(TOKENS, mask_pad=MASK_PAD), model.embed(TOKENS, mask_pad=MASK_PAD)


@pytest.mark.parametrize("mode", DEFINITIONS)
def test_each_mode_reads_only_the_real_steps(mode):
    mask_pad = np.concatenate([MASK_PAD, np.ones((1, 7), bool)])
    hidden = np.where(mask_pad[..., None], np.nan, normal(4, 7, 3))
    found = compiled(lambda x: pooled(x, mask_pad, mode))(hidden)
    np.testing.assert_allclose(found[:3], by_definition(hidden[:3], mode), atol=1e-6)
    assert not np.any(found[3])


@pytest.mark.parametrize(
    ("name", "pooling", "modes"),
    [
        ("bert", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, "cls mean"),
        ("qwen3", {"pooling_mode": ["lasttoken", "max"]}, "lasttoken max"),
    ],
)
def test_a_folder_is_embedded_as_it_says_and_goes_back_tuned(name, pooling, modes, tmp_path):
    models.save_pretrained(tiny(name), source := tmp_path / "source")
    modules = ("Pooling", pooling), ("Dense", DENSE), ("Normalize", None)
    [(weight, bias)] = write_modules(source, *modules)
    write_json(source / "config_sentence_transformers.json", {"truncate_dim": 4})
    model = models.from_pretrained(source)
    hidden, found = hidden_and_embedded(model)
    x = np.tanh(
        np.hstack([by_definition(hidden, x) for x in modes.split()]) @ weight.T + bias[None]
    )
    np.testing.assert_allclose(found, (x / np.linalg.norm(x, axis=1)[:, None])[:, :4], atol=1e-6)

    tuned = model.with_params({"pooling.dense.0.linear.weight": 2 * weight})
    models.save_pretrained(tuned, tmp_path / "tuned")
    back = models.from_pretrained(tmp_path / "tuned")
    assert back.config == model.config
    assert_trees_equal(back.params(), tuned.params())
    for file in ("modules.json", "1_Pooling/config.json", "2_Dense/config.json"):
        assert (tmp_path / "tuned" / file).read_bytes() == (source / file).read_bytes()


def test_a_record_from_before_embed_loads_once_the_pooling_is_left_out(tmp_path):
    models.save_pretrained(old := tiny("bert"), tmp_path)
    write_modules(tmp_path, MEAN, ("Dense", DENSE | {"in_features": 8}))
    store.save(old, tmp_path / "old.safetensors")
    model = models.from_pretrained(tmp_path).replace(pooling=None)
    assert_trees_equal(store.load(model, tmp_path / "old.safetensors").params(), old.params())


def test_another_pooling_replaces_the_folders_modules(tmp_path):
    models.save_pretrained(tiny("bert"), tmp_path)
    write_modules(tmp_path, MEAN, ("Dense", DENSE | {"in_features": 8}))
    pooling = models.PoolingConfig(modes=["max", "cls"], truncate_dim=3)
    models.save_pretrained(models.from_pretrained(tmp_path, pooling=pooling), tmp_path)
    assert models.from_pretrained(tmp_path).config.pooling == pooling
    assert not (tmp_path / "2_Dense").exists()


def test_a_classifier_takes_no_pooling_and_lora_leaves_it_frozen(tmp_path, key):
    models.save_pretrained(tiny("bert"), tmp_path)
    write_modules(tmp_path, MEAN, ("Dense", DENSE | {"in_features": 8}))
    assert models.from_pretrained(tmp_path, num_labels=2).pooling is None
    model = models.from_pretrained(tmp_path)
    adapted = jax.eval_shape(lambda: nn.apply_lora(model, 2, key=key, pattern="blocks.*"))
    assert not [id for id in adapted.params() if "pooling" in id]


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([("SpladePooling", {})], "lists Transformer, SpladePooling"),
        ([MEAN, ("Normalize", None), ("Dense", DENSE)], "Pooling, Normalize, Dense, but"),
        ([("Pooling", None)], "has no 1_Pooling/config.json"),
        ([("Pooling", {"include_prompt": False})], "include_prompt=False"),
        ([("Pooling", {"pooling_mode": "median"})], "median"),
        ([MEAN, ("Dense", DENSE | {"use_residual": True})], "use_residual=True"),
        ([MEAN, ("Dense", DENSE | {"activation_function": "mine.Tanh"})], "mine.Tanh"),
        (None, 'pass pooling="mean"'),
    ],
)
def test_other_modules_load_but_embed_refuses_them_by_name(modules, message, tmp_path):
    models.save_pretrained(tiny("bert"), tmp_path)
    if modules is not None:
        write_modules(tmp_path, *modules)
    model = models.from_pretrained(tmp_path)
    with pytest.raises((bj.InputError, ValueError), match=message):
        model.embed(TOKENS)


@downloads
def test_minilm_gives_the_normalized_mean_of_transformers():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A short text.", "And here is another."],
    )
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding="max_length", max_length=9, return_tensors="pt"
    )
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    mean = by_definition(hidden, "mean", batch.attention_mask.numpy() == 0)
    tokens = data.load_tokenizer(name).encode_padded(texts, 16)
    found = compiled(lambda x: x.embed(tokens, mask_pad=tokens == 0))(models.from_pretrained(name))
    expected = mean / np.linalg.norm(mean, axis=1)[:, None]
    print(f"{name}: off by {abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
