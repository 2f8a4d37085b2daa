"""A tiny pretrained chat model, whose tokens are bytes."""

import json
from pathlib import Path

import jax
import tokenizers

from burnjax import models

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<eos>", "<|im_start|>", "<|im_end|>", "<s>"]
VOCAB_SIZE, END = 256 + len(SPECIAL), 258


def write_tokenizer(folder, template=CHATML):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(tokenizers.models.BPE({x: at for at, x in enumerate(letters)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.add_special_tokens(SPECIAL)
    own.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 259)]
    )
    (folder := Path(folder)).mkdir(exist_ok=True)
    own.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"eos_token": "<eos>", "pad_token": "<eos>", "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def chat_model(seed=0, d_model=16):
    sizes = {"d_model": d_model, "d_ff": 24, "n_heads": 2, "n_heads_kv": 1, "n_layers": 1}
    config = models.LlamaConfig(VOCAB_SIZE, max_positions=128, stop_tokens=(256,), **sizes)
    model = config.init(jax.random.key(seed))
    # With logits as small as a new model's, a few steps could change no probability much.
    return model.with_params({"norm.gamma": 10 * model.norm.gamma.value}).valid()


def write_chat_model(folder, template=CHATML, **options):
    models.save_pretrained(chat_model(**options), folder)
    return write_tokenizer(folder, template)


def talk(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
