"""A pretrained language model in burnjax."""

from typing import Any

import jax
import numpy as np

from benchmarks.contenders.in_burnjax import learner_step
from benchmarks.contenders.repeated import Repeated
from benchmarks.workloads import LORA_RANK
from burnjax import models, nn, train


def lora(name: str, batch: Any) -> Repeated:
    model = models.from_pretrained(name)
    model = nn.apply_lora(model, LORA_RANK, key=jax.random.key(0), pattern="blocks.*")
    jitted = learner_step(model, train.language_modelling, batch)
    return Repeated(lambda: jitted.step().item(), jitted.compile_seconds)


def decode(
    name: str, prompt: Any, steps: int, bits: int | None = None, dtype: str = "float32"
) -> Repeated:
    model = models.from_pretrained(name, dtype=dtype)
    model = nn.quantize(model, bits, pattern="*") if bits else model  # As in llama.cpp's file.
    return Repeated(
        lambda: np.asarray(model.generate(prompt, steps, temperature=0, stop_tokens=())).sum()
    )
