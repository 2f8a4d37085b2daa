"""How a pretrained model generates where a call does not say: its `generation_config.json`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from burnjax._utils.hub_files import Files
from burnjax.core import Config, InputError
from burnjax.core.config import Fraction

_FILE = "generation_config.json"

# transformers' fields that change the text and that burnjax lacks, with the value that does not.
SEARCH_FIELDS = {"penalty_alpha": 0, "dola_layers": None}
BEAM_FIELDS = {"num_beam_groups": 1, "renormalize_logits": False}
SAMPLING_FIELDS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
UNSUPPORTED_FIELDS = {
    **SEARCH_FIELDS,
    **BEAM_FIELDS,
    **SAMPLING_FIELDS,
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_return_sequences"), 1),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "constraints", "watermarking_config")),
    **dict.fromkeys(("stop_strings", "max_time")),
    "token_healing": False,
}


class GenerationConfig(Config):
    """The defaults of `generate`, under transformers' names. By itself, it is greedy decoding.

    Attributes:
        do_sample: Whether to sample.
        temperature: Divides the logits before sampling.
        top_k: Sample from only this many of the likeliest tokens, or with 0 from all. By default,
            50 with `do_sample`, as in transformers.
        top_p: Nucleus sampling: keep the fewest tokens whose probabilities add up to this.
        min_p: Keep the tokens whose probability is at least this share of the highest.
        repetition_penalty: Above 1, makes the tokens so far less likely.
        num_beams: Above 1, the width of a beam search.
        length_penalty: That search divides a text's log-probability by its length to this power.
        early_stopping: With `True` it ends once `num_beams` texts have. With `False` it goes on
            while a running beam scores better than one of those, and with `"never"` while one
            still could.
        max_new_tokens: The most tokens that `burnjax generate` writes.
        max_length: Without `max_new_tokens`, the same with the prompt counted in.
        unsupported: The names of the file's other fields that would change the text, which
            `generate` refuses.
    """

    _own_unsupported: ClassVar[Mapping[str, Any]] = {}

    do_sample: bool = False
    temperature: NonNegativeFloat = 1.0
    top_k: NonNegativeInt | None = None
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    repetition_penalty: PositiveFloat = 1.0
    num_beams: PositiveInt = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt | None = None
    unsupported: tuple[str, ...] = ()

    @classmethod
    def _read(cls, fields: Mapping[str, Any], model_fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options in a file's fields. `model_fields` are those of config.json."""
        options = {name: fields[name] for name in cls.model_fields if name in fields}
        return options | ({"top_k": 0} if options.get("top_k") == -1 else {})  # vLLM's "all".

    def _written(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"unsupported"})


def with_generation_config(config: Any, files: Files, model_fields: dict[str, Any]) -> Any:
    """Return a model's config with the stop tokens and the generation config of its files.

    The file is plain JSON, and is read without transformers so that a model never lacks it.
    """
    if "generation" not in type(config).model_fields:
        return config
    own = files.settings(_FILE)
    # Older models have these fields in config.json, with a max_length of 20 where none was chosen.
    older = {k: x for k, x in model_fields.items() if (k, x) != ("max_length", 20)}
    fields = {k: x for k, x in (own or older).items() if x is not None and x != []}
    cls = getattr(config, "_generation_class", GenerationConfig)
    neutral = {k: x for k, x in UNSUPPORTED_FIELDS.items() if k not in cls.model_fields}
    neutral |= cls._own_unsupported
    if hasattr(config, "decoder_start_token"):
        neutral["decoder_start_token_id"] = config.decoder_start_token
    unsupported = [name for name, x in neutral.items() if fields.get(name, x) != x]
    more = fields.get("eos_token_id", [])
    stops = [*config.stop_tokens, *(more if isinstance(more, list) else [more])]
    try:
        generation = cls.from_dict(cls._read(fields, model_fields) | {"unsupported": unsupported})
        config = config.replace(stop_tokens=stops, generation=generation)
    except InputError as error:
        reason = str(error).replace("stop_tokens", "eos_token_id")
        raise InputError(
            f"Cannot use the {_FILE if own else 'config.json'} of {files.folder}: {reason}"
        ) from None
    return config.replace(stop_tokens=tuple(dict.fromkeys(config.stop_tokens)))


def written_generation_config(config: Any) -> dict[str, Any]:
    """Return the fields of a `generation_config.json` that a model's config holds."""
    stops, generation = list(config.stop_tokens), config.generation or GenerationConfig()
    fields = generation._written()
    return fields | ({"eos_token_id": stops[0] if len(stops) == 1 else stops} if stops else {})
