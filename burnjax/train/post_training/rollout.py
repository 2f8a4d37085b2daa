"""Sampling groups of completions, and turning their rewards into GRPO's batches."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from burnjax._utils.checks import integer, scalar
from burnjax._utils.packing import IGNORED_LABEL, balanced_bins, packed_rows
from burnjax.core import InputError
from burnjax.core.devices import to_numpy
from burnjax.data import Tokenizer

Reward = Callable[..., Sequence[float | None]]

# For each device. A CPU is as fast on few tokens, and then needs less memory.
_TOKENS_ON_A_CPU, _TOKENS_ON_AN_ACCELERATOR = 512, 4096
_MIN_STD = 1e-4  # As in TRL.


@dataclasses.dataclass(frozen=True)
class Rollout:
    """A Learner's `rollout` for `grpo`: it samples a group of completions for each prompt.

    The loader's batch is a list of dicts, each with a prompt's `input_ids`. Their `prompt`, or
    else the decoded tokens, and their other keys go to the reward. A completion's advantage is its
    reward less the group's mean, over the group's standard deviation.

    Args:
        tokenizer: Decodes the completions.
        reward: `reward(prompts, completions, **columns)` gets lists with an item for each
            completion, and returns a number for each. Several functions are summed, and then one
            may return None where it does not apply.
        max_new_tokens: The most tokens in a completion. It ends earlier at a stop token.
        num_generations: The completions in a group, which share one prefill.
        temperature: To sample at. Give `grpo` the same.
    """

    tokenizer: Tokenizer
    reward: Reward | Sequence[Reward]
    _: dataclasses.KW_ONLY
    max_new_tokens: int = 256
    num_generations: int = 8
    temperature: float = 1.0

    def __post_init__(self) -> None:
        integer("Rollout", "max_new_tokens", self.max_new_tokens, minimum=1)
        integer("Rollout", "num_generations", self.num_generations, minimum=2)
        scalar("Rollout", "temperature", self.temperature, math.ulp(0))
        if not self._functions or not all(map(callable, self._functions)):
            raise TypeError(f"Rollout got reward={self.reward!r:.60}, but expected functions.")

    @property
    def _functions(self) -> Sequence[Reward]:
        return self.reward if isinstance(self.reward, Sequence) else [self.reward]

    def __call__(self, model: Any, rows: Sequence[Mapping[str, Any]], key: Array) -> list[Any]:
        """Return the completions, packed into batches of one shape."""
        if not isinstance(rows, Sequence) or not all(
            isinstance(row, Mapping) and "input_ids" in row for row in rows
        ):
            raise TypeError(
                f"Rollout got the batch {rows!r:.60}, but expected a list of dicts with input_ids. "
                "Give the DataLoader batcher=list."
            )
        prompts = [np.asarray(row["input_ids"], np.int32) for row in rows]
        stops = getattr(getattr(model, "config", None), "stop_tokens", ())
        stops = stops or [x for x in [self.tokenizer.eos_token] if x is not None]
        completions = self._sample(model, prompts, stops, key)
        rewards = self._rewards(rows, [self._text(x, stops) for x in completions])
        groups = rewards.reshape(len(rows), -1)
        centred = np.where(np.ptp(groups, 1)[:, None] > 0, groups - groups.mean(1)[:, None], 0)
        advantages = (centred / (groups.std(1, ddof=1)[:, None] + _MIN_STD)).ravel()

        examples = []
        for at, completion in enumerate(completions):
            prompt = prompts[at // self.num_generations]
            tokens = np.concatenate([prompt, completion])
            labels = np.concatenate([np.full_like(prompt, IGNORED_LABEL), completion])
            examples.append({"input_ids": tokens, "labels": labels})
        return _batches(examples, rewards, advantages, model.devices())

    def _sample(
        self, model: Any, prompts: list[NDArray[np.int32]], stops: Sequence[int], key: Array
    ) -> list[NDArray[np.int32]]:
        lengths = np.array([len(prompt) for prompt in prompts])
        mask_pad = np.arange(lengths.max()) >= lengths[:, None]
        tokens = np.zeros(mask_pad.shape, np.int32)
        tokens[~mask_pad] = np.concatenate(prompts)
        if getattr(getattr(model, "config", None), "generation", None):  # The loss has no top-k.
            model = model.replace(config=model.config.replace(generation=None))
        written = model.generate(
            tokens,
            self.max_new_tokens,
            key=key,
            temperature=self.temperature,
            mask_pad=mask_pad,
            stop_tokens=stops,
            num_return_sequences=self.num_generations,
        )
        new = to_numpy(written)[:, -self.max_new_tokens :]
        has_ended = np.isin(new, stops)
        ends = np.where(has_ended.any(1), has_ended.argmax(1) + 1, new.shape[1])
        return [row[:end] for row, end in zip(new, ends, strict=True)]

    def _text(self, tokens: NDArray[np.int32], stops: Sequence[int]) -> str:
        is_text = ~np.isin(tokens, stops) & (tokens < self.tokenizer.vocab_size)
        return self.tokenizer.decode(tokens[is_text])

    def _rewards(self, rows: Sequence[Mapping[str, Any]], texts: list[str]) -> NDArray[np.float64]:
        repeated = [row for row in rows for _ in range(self.num_generations)]
        names = dict.fromkeys(x for row in rows for x in row if x not in ("input_ids", "prompt"))
        columns = {name: [row.get(name) for row in repeated] for name in names}
        prompts = [x.get("prompt") or self.tokenizer.decode(x["input_ids"]) for x in repeated]
        scores = np.array([_scores(each, prompts, texts, columns) for each in self._functions])
        if (is_unscored := np.isnan(scores).all(0)).any():
            at = is_unscored.argmax()
            raise InputError(
                f"The reward is None or NaN for the completion {texts[at]!r:.60} of the prompt "
                f"{prompts[at]!r:.60}, but expected a number from at least one function."
            )
        return np.asarray(np.nansum(scores, 0))


def _scores(
    function: Reward, prompts: list[Any], texts: list[str], columns: dict[str, list[Any]]
) -> NDArray[np.float64]:
    given = function(list(prompts), list(texts), **columns)
    try:
        scores = np.array(given, np.float64)
    except (TypeError, ValueError):
        scores = np.empty(0)
    if scores.shape != (len(texts),) or np.isinf(scores).any():
        raise InputError(
            f"The reward {getattr(function, '__name__', function)} returned {given!r:.60}, but "
            f"expected a list of {len(texts)} finite numbers: one for each completion."
        )
    return scores


def _batches(
    examples: list[dict[str, Any]], rewards: Any, advantages: Any, devices: Sequence[Any]
) -> list[Any]:
    """The shape is fixed, and the number of batches varies, so that one program serves all."""
    lengths = np.array([len(each["input_ids"]) for each in examples])
    usual = _TOKENS_ON_A_CPU if devices[0].platform == "cpu" else _TOKENS_ON_AN_ACCELERATOR
    width, count = max(usual, 1 << int(lengths.max() - 1).bit_length()), len(devices)
    rows = count * math.ceil(lengths.sum() / width / count)
    while True:
        bins = balanced_bins(lengths[:, None], rows)
        if max(lengths[x].sum() for x in bins) <= width:
            break
        rows += count

    packed = packed_rows([[examples[at] for at in row] for row in bins], width)
    mean_length = np.mean([(each["labels"] != IGNORED_LABEL).sum() for each in examples])
    packed["mean_length"] = np.full(rows, mean_length, np.float32)
    by_segment = zip(bins, packed["segment_ids"], strict=True)
    packed["advantages"] = np.float32([np.r_[0, advantages[x]][ids] for x, ids in by_segment])
    packed["rewards"] = np.array([rewards[x].sum() / max(len(x), 1) for x in bins], np.float32)
    return [
        {name: x[at : at + count] for name, x in packed.items()} for at in range(0, rows, count)
    ]
