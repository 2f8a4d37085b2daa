"""The model that `train.teacher` names."""

import json

from burnjax import data, models
from burnjax.core import InputError, Module
from burnjax.models._internal import origin_of
from burnjax.run.tokenizer_files import tokenizer_files

_FILE = "tokenizer.json"


def load_teacher(source: str, tokenizer: data.Tokenizer) -> Module:
    """Refuse one whose token ids stand for other text than the student's."""
    teacher: Module = models.from_pretrained(source)
    if not getattr(teacher, "_predicts_next_token", False) or not hasattr(teacher, "features"):
        raise InputError(f"train.teacher is {source!r}, but expected a decoder's language model.")
    origin = origin_of(teacher)
    file = origin.assets.get(_FILE) if origin else None
    theirs = _vocabulary(file or tokenizer_files(data.load_tokenizer(source), 0, 0)[_FILE])
    for id, token in _vocabulary(tokenizer_files(tokenizer, 0, 0)[_FILE]).items():
        if theirs.get(id) != token:
            raise InputError(
                f"train.teacher has another tokenizer: its token {id} is {theirs.get(id)!r}, but "
                f"the student's is {token!r}. Choose a teacher from the same family."
            )
    return teacher


def _vocabulary(file: bytes) -> dict[int, str]:
    settings = json.loads(file)
    own = settings["model"]["vocab"]  # Unigram's is a list, with scores.
    pairs = own.items() if isinstance(own, dict) else ((x[0], id) for id, x in enumerate(own))
    added = {each["id"]: each["content"] for each in settings.get("added_tokens", ())}
    return {id: token for token, id in pairs} | added
