"""Writing a text for each text, as in translation or summarization."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from burnjax import metrics, models
from burnjax._utils.logging import logger
from burnjax._utils.packing import IGNORED_LABEL
from burnjax.data._internal import UNSPACED
from burnjax.metrics._internal import score_sequences
from burnjax.run.examples import Example, full_batches, padded, token_batch, width_for
from burnjax.run.tasks.sequences import Generating

_WORD = rf"[{UNSPACED}]|[^\W{UNSPACED}]+"


class Seq2Seq(Generating):
    name, heads = "seq2seq", ("seq2seq_lm",)

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]]:
        return "pairs of texts", ["seq2seq_lm"]

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        own, labels = self.preprocessing, [x.labels for x in examples]
        # One width for all but the rare held-out target, since each pair of widths compiles.
        width = width_for(max(*own.target_shape, *map(len, labels)))
        inputs = token_batch(examples, own.pad_token, own.input_shape[0])
        return inputs | {"labels": padded(labels, IGNORED_LABEL, width)}

    def for_inference(self, model: Any, options: Any) -> Any:
        """transformers would stop at 20 tokens, where the model's files set no length."""
        own = model.config.generation or models.GenerationConfig()
        steps = max(2 * self.preprocessing.target_shape[0], own.max_new_tokens or 0)
        beams = options.num_beams or own.num_beams
        own = own.replace(max_new_tokens=steps, num_beams=beams, do_sample=False)
        return model.replace(config=model.config.replace(generation=own))

    def predictions(
        self, model: Any, examples: Sequence[Example], batch_size: int
    ) -> Iterator[str]:
        own, limit, texts = (
            model.config.generation,
            self.preprocessing.input_shape[0],
            dict[int, Any](),
        )
        if own.unsupported:
            names = ", ".join(own.unsupported)
            logger.warning(f"Generating without the model's {names}, which burnjax lacks.")
        options = {"generation_config": own.replace(unsupported=())}
        for places, some in full_batches(examples, batch_size, limit):
            tokens, mask = token_batch(some, self.preprocessing.pad_token, limit).values()
            new = model.generate(tokens, own.max_new_tokens, mask_pad=mask == 0, **options)
            texts |= dict(zip(places, np.asarray(new), strict=False))
        tokenizer: Any = self.preprocessing.text_tokenizer
        for _, tokens in sorted(texts.items()):
            kept = tokens[~np.isin(tokens, model.config.stop_tokens)]
            yield tokenizer._tokenizer.decode(kept.tolist(), skip_special_tokens=True).strip()

    def _scores(self, predictions: list[str], targets: list[str]) -> dict[str, float]:
        both = predictions, targets
        words = ([re.findall(_WORD, text.casefold()) for text in x] for x in both)
        with_marks = ([re.findall(rf"{_WORD}|\S", text) for text in x] for x in both)
        are_same = [x.split() == y.split() for x, y in zip(*both, strict=True)]
        return {
            "exact_match": float(np.mean(are_same)),
            "rouge_l": score_sequences(metrics.RougeLScore(0), *words),
            "bleu": score_sequences(metrics.BleuScore(4, 0, "exponential"), *with_marks),
        }
