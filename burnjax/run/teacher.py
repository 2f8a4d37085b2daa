"""The model that `train.teacher` names."""

from burnjax import data, models
from burnjax.core import InputError, Module
from burnjax.models._internal import origin_of
from burnjax.run.tokenizer_files import vocabulary_of


def load_teacher(source: str, tokenizer: data.Tokenizer) -> Module:
    """Refuse one whose token ids stand for other text than the student's."""
    teacher: Module = models.from_pretrained(source)
    if not getattr(teacher, "_predicts_next_token", False) or not hasattr(teacher, "features"):
        raise InputError(f"train.teacher is {source!r}, but expected a decoder's language model.")
    origin = origin_of(teacher)
    file = origin.assets.get("tokenizer.json") if origin else None
    theirs = vocabulary_of(file or data.load_tokenizer(source))
    for id, token in vocabulary_of(tokenizer).items():
        if theirs.get(id) != token:
            raise InputError(
                f"train.teacher has another tokenizer: its token {id} is {theirs.get(id)!r}, but "
                f"the student's is {token!r}. Choose a teacher from the same family."
            )
    return teacher
