"""Writing what is said in each audio file."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from burnjax import data, metrics
from burnjax._utils.packing import IGNORED_LABEL
from burnjax.data._internal import feature_extractor, log_mel
from burnjax.metrics._internal import score_sequences
from burnjax.models._internal import transcripts
from burnjax.run.examples import Example, padded, width_for
from burnjax.run.tasks.sequences import Generating


class SpeechRecognition(Generating):
    name, heads = "speech_recognition", ("speech_seq2seq_lm",)

    @property
    def _speech(self) -> Any:
        return self.preprocessing.speech

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]]:
        return "audio with its text", ["speech_seq2seq_lm"]

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        extractor = feature_extractor(self._speech.feature_extractor)
        audio = (data.load_audio(str(x.audio), extractor.sampling_rate) for x in examples)
        labels = [x.labels for x in examples]
        longest = max(*self.preprocessing.target_shape, *map(len, labels))
        return {
            "input_features": np.stack(
                [log_mel(extractor, x[: extractor.n_samples]) for x in audio]
            ),
            "labels": padded(labels, IGNORED_LABEL, width_for(longest, self._speech.max_length)),
        }

    def for_inference(self, model: Any, options: Any) -> Any:
        """It goes on with the prompt that it was tuned with."""
        own = {"language": self._speech.language, "task": self._speech.task}
        own |= {"num_beams": options.num_beams, "return_timestamps": False}
        return model.replace(config=model.config._generating(**own))

    def predictions(
        self, model: Any, examples: Sequence[Example], batch_size: int
    ) -> Iterator[str]:
        files = (str(example.audio) for example in examples)
        return (x.text for x in transcripts(model, files, batch_size, None))

    def _scores(self, predictions: list[str], targets: list[str]) -> dict[str, float]:
        words = [list(map(_words, texts)) for texts in (predictions, targets)]
        characters = (list(map(" ".join, texts)) for texts in words)
        return {
            "wer": score_sequences(metrics.WordErrorRate(0), *words),
            "cer": score_sequences(metrics.CharErrorRate(0), *characters),
        }


def _words(text: str) -> list[str]:
    """Neither case nor punctuation can be heard. Combining marks stay, as many scripts need."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return "".join(" " if unicodedata.category(x)[0] == "P" else x for x in plain).split()
