"""A tiny run of each method of post-training."""

import json
import random
from pathlib import Path

from tests.models.chat import CHATML, talk, write_chat_model

REWARDS = """
def has_letter(prompts, completions, letter, **others):
    assert all(isinstance(x, str) for x in (*prompts, *completions, *letter))
    return [sum(map(str.isalpha, text)) / 4 for text in completions]
"""
_draw = random.Random(0)
_WORDS = ["".join(_draw.choices("abc", k=_draw.randint(2, 9))) + str(at) for at in range(20)]
ROWS = {
    "chat": [{"messages": talk(word, "a" * len(word))} for word in _WORDS],
    "preferences": [{"prompt": x, "chosen": "a" * len(x), "rejected": "zz"} for x in _WORDS],
    "prompts": [{"prompt": word, "letter": "a"} for word in _WORDS],
}
GRPO = 'reward = "rewards_of_tests:has_letter"\nmax_new_tokens = 4\nnum_generations = 4\n'
METHODS = {
    "chat": ("chat", "lora = 2", ""),
    "dpo": ("preferences", "lora = 2", ""),
    "full dpo": ("preferences", "", ""),
    "grpo": ("prompts", "lora = 2", GRPO),
    "full grpo": ("prompts", "", GRPO),
    "distillation": ("chat", "", 'teacher = "teacher"\n'),
}


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_method(method, template=CHATML):
    kind, model, train = METHODS[method]
    write_chat_model("base", template)
    if "teacher" in train:
        write_chat_model("teacher", seed=1, d_model=8)
    write_rows(ROWS[kind])
    Path("rewards_of_tests.py").write_text(REWARDS)
    Path("run.toml").write_text(
        f'[data]\nkind = "{kind}"\npath = "rows.jsonl"\nvalid_fraction = 0.2\n'
        f'[model]\npretrained = "base"\n{model}\n[optimizer]\nlr = 0.02\n'
        f"[train]\nepochs = 3\nbatch_size = 4\n{train}"
    )
