"""Small models of pretrained families in burnjax."""

from pathlib import Path
from typing import Any

import jax

import burnjax as bj
from benchmarks.contenders.in_burnjax import learner_step
from benchmarks.contenders.jitted import Jitted
from benchmarks.contenders.repeated import Repeated


def train(folder: Path, batch: Any) -> Jitted:
    model = bj.models.from_pretrained(folder).train()
    return learner_step(model, bj.train.language_modelling, {"input_ids": batch})


def forward(folder: Path, batch: Any) -> Repeated:
    model, logits = bj.models.from_pretrained(folder), jax.jit(lambda model, x: model(x))
    return Repeated(lambda: float(logits(model, batch)[0, 0, 0]))
