"""The rewards of `configs/grpo.toml`. Each gets lists, with an item for each completion."""

import re


def is_right(prompts: list[str], completions: list[str], answer: list[int]) -> list[float]:
    """1 if the completion's last number is the file's `answer`."""
    last = [re.findall(r"\d+", text)[-1:] for text in completions]
    return [float(found == [str(wanted)]) for found, wanted in zip(last, answer, strict=True)]


def brevity(prompts: list[str], completions: list[str], **columns: list[object]) -> list[float]:
    return [-len(text) / 200 for text in completions]
