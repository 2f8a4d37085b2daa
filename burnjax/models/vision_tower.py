"""Checkpoints in which a vision tower stands beside a language model."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from burnjax.core import InputError
from burnjax.models.config_json import read_config
from burnjax.models.family import Family, Fields, written_token_fields

_TIE = "tie_word_embeddings"


class BesideVisionTower(Family):
    """Put this before a language model's family, as the bases of the whole checkpoint's.

    The language model is read from `text_config`. The tensors that match `_towers` are not run, and
    `save_pretrained` writes them back.
    """

    prefix = "model.language_model."
    _other_prefixes: ClassVar[Sequence[str]] = ("language_model.model.", "language_model.")
    _renames: ClassVar[Mapping[str, str]] = {"language_model.lm_head.": "lm_head."}

    @property
    def _text(self) -> Family:
        family: Family = type(self).__bases__[-1]()
        return family

    def read_config(self, fields: Fields, head: str) -> Fields:
        if not isinstance(text := fields.get("text_config"), dict):
            raise InputError(f"text_config is {text!r:.80}, but expected a table.")
        # `fields` has the defaults filled in, and of these two the outer one counts.
        outer = {_TIE: fields[_TIE]} | {"eos_token_id": fields.get("eos_token_id")}
        given = text | {name: x for name, x in outer.items() if x is not None}
        try:
            options = dict(read_config(self._text, given, head, {}))
        except InputError as error:
            raise InputError(f"in text_config, {error}") from None
        return {name: x for name, x in options.items() if name not in self.reset_options}

    def write_config(self, config: Any) -> Fields:
        text = {"model_type": self._text.model_type} | self._text.write_config(config)
        stops = written_token_fields(config)["eos_token_id"]
        return {"text_config": text, _TIE: config.tie_embeddings, "eos_token_id": stops}
