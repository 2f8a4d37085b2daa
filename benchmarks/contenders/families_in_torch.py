"""Small models of pretrained families in transformers, which also draws the weights for all."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.contenders.in_torch import Runner

transformers.logging.disable_progress_bar()


def write(model_type: str, fields: Mapping[str, Any], folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def train(folder: Path, batch: Any, **options: Any) -> Runner:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()
    tokens = torch.tensor(batch).long()

    def loss() -> Any:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return Runner(model, loss, "float32", compiled=False, gpu=False)
