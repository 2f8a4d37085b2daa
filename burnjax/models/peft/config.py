"""A PEFT adapter's `adapter_config.json`."""

import re
from typing import Any, Self

import pydantic
from pydantic import Field, PositiveInt

from burnjax._utils.hub_files import Files
from burnjax.core import InputError
from burnjax.core.config import FractionBelowOne
from burnjax.nn._internal import lora_scale

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TENSOR_PREFIX = "base_model.model."
# Each `task_type`, with its head.
TASKS = {
    "CAUSAL_LM": "causal_lm",
    "SEQ_2_SEQ_LM": "seq2seq_lm",
    "SEQ_CLS": "sequence_classification",
    "TOKEN_CLS": "token_classification",
    "FEATURE_EXTRACTION": "none",
}

_MERGE = "Merge it with PEFT's merge_and_unload, and save that model to a new folder."
# The others, such as PiSSA's and LoftQ's, change the base model's weights too.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
# These do not change what the tensors compute. Any other field must be off, as a variant of LoRA
# that PEFT adds later would be.
_WITHOUT_EFFECT = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "inference_mode"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config", "peft_version"),
)


class AdapterConfig(pydantic.BaseModel):
    """The fields that burnjax applies, under PEFT's names and with its defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    r: PositiveInt = 8
    lora_alpha: float = Field(default=8, allow_inf_nan=False)
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = None
    use_rslora: bool = False
    lora_dropout: FractionBelowOne = 0.0

    @classmethod
    def read(cls, files: Files) -> Self:
        fields = files.settings(ADAPTER_CONFIG)
        try:
            _check_is_plain_lora(fields)
            config = cls.model_validate(fields)
            if config.task_type not in (None, *TASKS):
                raise ValueError(
                    f"its task_type is {config.task_type!r}, but expected {' or '.join(TASKS)}."
                )
            for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
                _matches(pattern, "")
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            reason = f"{first['loc'][0]} has {first['input']!r:.60}. {first['msg']}."
        except re.error as error:
            reason = f"the pattern {pattern!r} is no regular expression: {error.msg}."
        except ValueError as error:
            reason = str(error)
        else:
            return config
        raise InputError(f"Cannot use the {ADAPTER_CONFIG} of {files.folder}: {reason}")

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        return lora_scale(alpha, self.rank(module), self.use_rslora)


def _check_is_plain_lora(given: dict[str, Any]) -> None:
    fields = dict(given)
    lacking = {}
    if (kind := fields.pop("peft_type", None)) != "LORA":
        raise ValueError(f"its peft_type is {kind!r:.60}, but burnjax has only 'LORA'. {_MERGE}")
    if (start := fields.pop("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        lacking["init_lora_weights"] = start
    if (bias := fields.pop("bias", "none")) != "none":
        lacking["bias"] = bias
    known = (*AdapterConfig.model_fields, *_WITHOUT_EFFECT)
    lacking |= {name: x for name, x in fields.items() if x and name not in known}
    if lacking:
        listed = " and ".join(f"{name}={x!r:.60}" for name, x in lacking.items())
        raise ValueError(f"it has {listed}, which burnjax lacks. {_MERGE}")


def _for_module(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    found = (x for pattern, x in (patterns or {}).items() if _matches(pattern, module))
    return float(next(found, default))


def _matches(pattern: str, module: str) -> bool:
    """A pattern is a regular expression for the last parts of a module's name."""
    return re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module) is not None
