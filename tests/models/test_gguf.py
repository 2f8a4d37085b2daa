"""llama.cpp computes our model, and our tokens, from our GGUF files."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.request

import jax
import numpy as np
import pytest
import tokenizers
from tokenizers import pre_tokenizers

import burnjax as bj
from burnjax import data, models, nn
from tests.helpers import drawn
from tests.models.hub import update, write_pretrained
from tests.models.tiny import tiny

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="Needs llama.cpp's llama-server on the PATH."
)

TEXTS = [
    "Hello, world! It's 2024, and THEY'LL pay $1234567.89 for   three  spaces.\n\n\tNext line",
    "naïve café, 日本語のテキスト 🙂 x=y+1; // done\r\n",
    "the theme of the other theory",
]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {"vocab_size": 420, "d_model": 32, "d_ff": 48, "n_heads": 2, "n_layers": 2}
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]"
    r"?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITS = {
    "llama3": LLAMA3_SPLIT,
    "dbrx": LLAMA3_SPLIT,
    "qwen": LLAMA3_SPLIT.replace("{1,3}", ""),
    "tekken": TEKKEN_SPLIT,
    "unknown": r"\w+",
}


def trained_tokenizer(kind):
    special, alphabet = ["<s>", "</s>", "<|start|>", "<|stop|>"], []
    if kind in ("sentencepiece", "metaspace"):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        model = tokenizers.models.BPE(ignore_merges=kind in ("llama3", "tekken"))
        tokenizer, alphabet = tokenizers.Tokenizer(model), pre_tokenizers.ByteLevel.alphabet()
        steps = [pre_tokenizers.Digits(True)] * (kind == "smollm")
        if kind in SPLITS:
            steps.append(pre_tokenizers.Split(tokenizers.Regex(SPLITS[kind]), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(False, use_regex=kind not in SPLITS))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    texts = [x.replace("🙂", "") for x in TEXTS]
    tokenizer.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=370, **options))
    if kind in ("llama3", "sentencepiece"):
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    settings = json.loads(tokenizer.to_str())
    if kind == "sentencepiece":  # Its merges are all the ways to make each token.
        known = settings["model"]["vocab"]
        made = ("".join(pair) for pair in settings["model"]["merges"])
        pairs = ([x[:at], x[at:]] for x in made for at in range(1, len(x)))
        settings["model"]["merges"] = [pair for pair in pairs if set(pair) <= known.keys()]
    if kind == "metaspace":
        settings["model"]["vocab"]["he"] = tokenizer.get_vocab_size()  # But t and he never merge.
    return settings | {"added_tokens": settings["added_tokens"][:4]}


def pretrained(folder, config, kind="gpt2"):
    config = config.replace(stop_tokens=(3, 1))
    model, settings = drawn(lambda: config.init(jax.random.key(0))), trained_tokenizer(kind)
    # llama-server fails on a text that is no UTF-8, so the other tokens get a logit of 0.
    is_word = np.zeros((config.vocab_size, 1), np.float32)
    is_word[[id for x, id in settings["model"]["vocab"].items() if x.isascii() and x.isalnum()]] = 1
    model = bj.replace_at(model, "head.weight", np.asarray(model.head.weight.value) * is_word)
    models.save_pretrained(model, folder)
    update(folder / "tokenizer.json", **settings)
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    update(folder / "tokenizer_config.json", chat_template=TEMPLATE, **names)
    return models.from_pretrained(folder)


@contextlib.contextmanager
def llama_server(path):
    """Yield a function that posts to it. The cache is in float32, as ours is."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode()) as reply:
            return json.load(reply)

    flags = (
        f"--host 127.0.0.1 --port {port} -t 1 -c 256 -np 1 -ctk f32 -ctv f32 -fa off --no-warmup"
    )
    with (log := path.with_suffix(".log")).open("w") as file:
        server = subprocess.Popen(["llama-server", "-m", path, *flags.split()], stderr=file)
    try:
        for _ in range(1200):
            assert server.poll() is None, log.read_text()[-2000:]
            with contextlib.suppress(OSError):
                post("tokenize", content="")
                break
            time.sleep(0.05)
        yield post
    finally:
        server.kill()
        server.wait()


def completed(post, prompt, steps):
    options = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "cache_prompt": False}
    reply = post(
        "completion", prompt=prompt, n_predict=steps, return_tokens=True, n_probs=8, **options
    )
    return reply["tokens"], reply.get("completion_probabilities")


def assert_same_model(post, model, prompt, steps=12):
    # llama.cpp looks GELU up in a table of float16.
    tolerance = 2e-2 if isinstance(model, models.Gpt) else 1e-3
    tokens, probabilities = completed(post, prompt, steps)
    ours = [x.item() for x in model.stream([prompt], steps, temperature=0)]
    assert tokens == ours
    logits = jax.jit(lambda model, x: model(x))(model, np.array([prompt + ours]))[0]
    expected = np.asarray(jax.nn.log_softmax(logits[len(prompt) - 1 :]))
    for step, wanted in zip(probabilities, expected[:-1], strict=True):
        ids, found = zip(*((x["id"], x["logprob"]) for x in step["top_logprobs"]), strict=True)
        np.testing.assert_allclose(found, wanted[list(ids)], atol=tolerance)


def assert_same_tokens(post, tokenizer):
    for text in TEXTS:
        found = post("tokenize", content=text, add_special=True)["tokens"]
        assert found == tokenizer.encode(text).tolist()
    messages = [{"role": "user", "content": TEXTS[0]}]
    found = post("tokenize", content=post("apply-template", messages=messages)["prompt"])["tokens"]
    assert found == tokenizer.to_transformers().apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    return found


def scaled(kind, **options):
    first = None if kind == "linear" else 64
    return {"rope_scaling": nn.RopeScaling(kind, 4.0, original_max_positions=first, **options)}


BIASES = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), True)
MODELS = {
    "llama3": models.LlamaConfig(n_heads_kv=1, d_head=8, **scaled("llama3"), **SIZES),
    "smollm": models.LlamaConfig(**scaled("linear"), **BIASES, **SIZES),
    "sentencepiece": models.LlamaConfig(model_type="mistral", tie_embeddings=False, **SIZES),
    "qwen": models.LlamaConfig(model_type="qwen2", qkv_bias=True, **scaled("yarn"), **SIZES),
    "tekken": models.Qwen3Config(d_head=24, **scaled("yarn", attention_factor=1.5), **SIZES),
    "dbrx": models.Qwen3Config(n_heads_kv=1, tie_embeddings=False, epsilon=0.1, **SIZES),
    "gpt2": models.GptConfig(max_length=256, **SIZES),
}


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_llama_cpp_has_our_tokens_and_probabilities(tmp_path, kind):
    model = pretrained(tmp_path, MODELS[kind], kind)
    models.save_gguf(model, tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf") as post:
        prompt = assert_same_tokens(post, data.load_tokenizer(tmp_path))
        assert_same_model(post, model, prompt)
        for stop in model.config.stop_tokens:
            forced = {"logit_bias": [[stop, 1000]], "temperature": 0, "n_predict": 3}
            assert post("completion", prompt=prompt, **forced)["stop_type"] == "eos"


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_llama_cpp_writes_the_greedy_tokens_of_a_real_model(tmp_path, name):
    model, tokenizer = models.from_pretrained(name), data.load_tokenizer(name)
    models.save_gguf(model, tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf") as post:
        if tokenizer.options["chat_template"]:
            prompt = assert_same_tokens(post, tokenizer)
        else:
            prompt = post("tokenize", content=TEXTS[0], add_special=True)["tokens"]
            assert prompt == tokenizer.encode(TEXTS[0]).tolist()
        assert_same_model(post, model, prompt, 48)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 2**-11), ("bfloat16", 2**-8), ("q8_0", 2**-7), ("q4_0", 2**-3)]
)
def test_matrices_take_the_dtype_where_they_can_and_adapters_are_merged(tmp_path, dtype, error):
    model = nn.apply_lora(pretrained(tmp_path, MODELS["dbrx"]), 2, key=jax.random.key(0))
    model = model.with_params({id: x + 0.1 for id, x in model.params().items()})
    models.save_gguf(model, tmp_path / "model.gguf", dtype=dtype)
    tensors = {x.name: x for x in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    found, wanted = tensors["blk.1.ffn_up.weight"], np.asarray(model.blocks[1].mlp.up.matrix).T
    difference = gguf.dequantize(found.data, found.tensor_type) - wanted
    assert 0 < np.abs(difference).max() <= error * np.abs(wanted).max()
    assert tensors["output_norm.weight"].tensor_type.name == "F32"
    # A row of 48 is no whole number of blocks.
    assert tensors["blk.1.ffn_down.weight"].tensor_type.name.endswith("F16")


@pytest.mark.slow
def test_the_context_ends_where_a_window_would_begin(tmp_path, caplog):
    config = MODELS["sentencepiece"].replace(sliding_window=100)
    models.save_gguf(pretrained(tmp_path, config), tmp_path / "model.gguf")
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["llama.context_length"].contents() == 100
    assert "sliding_window" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "kind", "message"),
    [
        ("llama3", {"activation": "gelu"}, "gpt2", "activation='gelu'"),
        ("qwen", scaled("llama3"), "gpt2", "rope_scaling.kind='llama3'"),
        ("qwen", scaled("yarn", beta_fast=8), "gpt2", "rope_scaling.beta_fast=8"),
        ("qwen", {"d_head": 4}, "gpt2", "d_head=4"),
        ("llama3", {}, "unknown", "tokenizer splits by"),
        ("llama3", {}, "metaspace", "does not merge"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, name, changes, kind, message):
    model = pretrained(tmp_path, MODELS[name].replace(**changes), kind)
    with pytest.raises(ValueError, match=message):
        models.save_gguf(model, tmp_path / "model.gguf")
    assert not list(tmp_path.rglob("*.gguf"))


@pytest.mark.slow
def test_a_family_without_its_own_facts_a_classifier_and_other_tokenizers_are_refused(
    tmp_path, monkeypatch
):
    class Variant(models.LlamaFamily):
        model_type = "variant"

    monkeypatch.setitem(models.family.FAMILIES, "variant", Variant())
    variant = write_pretrained(tmp_path / "variant", config={"model_type": "variant"})
    for model, message in [
        (models.from_pretrained(variant), "a variant model, but .* llama, mistral"),
        (tiny("bert"), "a bert model"),
        (tiny("qwen2"), "head 'sequence_classification'"),
        (tiny("llama"), "has no tokenizer"),
        (models.from_pretrained(write_pretrained(tmp_path / "words")), "WordLevel"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.save_gguf(model, tmp_path / "model.gguf")
