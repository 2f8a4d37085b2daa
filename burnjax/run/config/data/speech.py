"""Audio files that a table lists, with what is said in them."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from burnjax.core import InputError
from burnjax.data._internal import (
    AUDIO_SUFFIXES,
    Column,
    Table,
    audio_seconds,
    feature_extractor,
    feature_extractor_settings,
    file_groups,
)
from burnjax.models._internal import DETECTED
from burnjax.run.config.data.base import DataRequirements, Unlabelled
from burnjax.run.config.data.sequence_table import SequenceTable, texts_in
from burnjax.run.config.types import IsPath
from burnjax.run.examples import Example
from burnjax.run.preprocessing import Preprocessing, SpeechPreprocessing


class Speech(SequenceTable):
    """A table of [audio files and their texts](speech.md#fine-tuning), for Whisper."""

    _usual_names: ClassVar[Mapping[str, Sequence[str]]] = {
        "audio": ("audio", "path", "file", "file_name"),
        "text": ("text", "sentence", "transcription", "transcript"),
    }
    _task: ClassVar[str] = "speech_recognition"
    _example_model: ClassVar[str] = "openai/whisper-tiny"

    audio: str | None = Field(
        default=None,
        description="The column of paths. By default, the one named `audio`, `path`, `file` or "
        "`file_name`.",
    )
    text: str | None = Field(
        default=None,
        description="The column of texts. By default, the one named `text`, `sentence`, "
        "`transcription` or `transcript`.",
    )
    audio_dir: Annotated[str | None, IsPath()] = Field(
        default=None, description="Where the paths start. By default, in the table's folder."
    )
    language: str | None = Field(
        default=None, description="That of the speech, such as `en`. A multilingual model needs it."
    )
    task: Literal["transcribe", "translate"] | None = Field(
        default=None, description="`translate` if the texts are English translations."
    )

    def _preprocessing(self, tables: Sequence[Table], needs: DataRequirements) -> Preprocessing:
        source: Any = needs.pretrained
        tokenizer: Any = needs.tokenizer
        if "speech_seq2seq_lm" not in source.family.architectures.values():
            raise InputError(
                f"model.pretrained is a {source.family.model_type} model, but expected a Whisper."
            )
        options = {"language": self.language, "task": self.task, "return_timestamps": False}
        config = source.config()._generating(**options)
        if DETECTED in (prompt := config.generation._prompt()):
            raise InputError(
                "The model is multilingual, and is tuned with the token of a language. Set "
                'data.language to that of the speech, such as "en".'
            )
        if names := ", ".join(config.generation.unsupported):
            raise InputError(
                f"The model's generation config sets {names}, which burnjax lacks. Save the model "
                "to a folder, and delete that from its generation_config.json."
            )
        speech = SpeechPreprocessing(
            feature_extractor_settings(source.files),
            prompt,
            (config.stop_tokens or (tokenizer.eos_token,))[0],
            config.max_length,
            language=self.language,
            task=self.task,
        )
        stored = json.loads(tokenizer.to_json())
        return Preprocessing(self._task, tokenizer=stored, speech=speech)

    def _examples(
        self, inputs: Column, targets: Column | None, preprocessing: Preprocessing
    ) -> list[Example]:
        folder = Path(self.audio_dir or inputs.path.parent)
        files = [folder / cell.replace("\\", "/") for cell in texts_in(inputs)]
        inputs.refuse(
            ~np.array([*map(os.path.isfile, files)]),
            f"but {folder} has no such file. Correct the row, or set data.audio_dir.",
        )
        seconds = np.array([*map(audio_seconds, files)])
        inputs.refuse(seconds == 0, "which has no samples. Delete the row.")
        if targets is None:
            return [Example(audio=file) for file in files]
        own: Any = preprocessing.speech
        window = feature_extractor(own.feature_extractor).chunk_length
        inputs.refuse(
            seconds > window,
            f"which is longer than the {window} seconds that the model hears at once. Split the "
            "audio and its text, or delete the row.",
        )
        texts = [" ".join(text.split()) for text in texts_in(targets)]
        encode = preprocessing.text_tokenizer._encode_plain
        # Whisper begins its text with a space.
        labels = [
            np.array([*own.prompt, *encode(f" {x}"), own.stop_token], np.int32) for x in texts
        ]
        targets.refuse(
            np.array([len(x) > own.max_length for x in labels]),
            f"which has more than the model's {own.max_length} tokens. Split or delete the row.",
        )
        rows = zip(files, labels, texts, strict=True)
        return [Example(audio=file, labels=tokens, target=text) for file, tokens, text in rows]

    def _duplicates(self, examples: Sequence[Example]) -> Any:
        return file_groups([Path(str(example.audio)) for example in examples])

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        if not (path.is_dir() or path.suffix.lower() in AUDIO_SUFFIXES):
            return super().read_unlabelled(path, preprocessing, given)
        files = audio_files(path)
        return Unlabelled([Example(audio=x) for x in files], {"input": [*map(str, files)]})


def audio_files(path: Path) -> list[Path]:
    """Return a file, or those in a folder, once all are known to be audio."""
    files = [path]
    if path.is_dir():
        named = (x for x in path.rglob("*") if x.suffix.lower() in AUDIO_SUFFIXES)
        if not (files := sorted(x for x in named if not x.name.startswith("."))):
            raise InputError(f"{path} has no files that end in {', '.join(AUDIO_SUFFIXES)}.")
    for file in files:
        if not audio_seconds(file):
            raise InputError(f"{file} has no samples, but expected audio.")
    return files
