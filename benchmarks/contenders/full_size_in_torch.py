"""The full-size workloads in transformers and PEFT: compiled, or with Liger's kernels."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.contenders.in_torch import Runner, choose_device
from benchmarks.contenders.repeated import Repeated
from benchmarks.full_size import Decoding, Training
from benchmarks.workloads import LORA_RANK
from burnjax import models


def _load(folder: Path, device: str) -> Any:
    transformers.logging.disable_progress_bar()
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder, dtype="auto").to(device)


def _with_adapters(model: Any, folder: Path) -> Any:
    import peft

    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(model, config)
    for id, array in np.load(folder / "adapters.npz").items():
        _, number, *path, _, name = id.split(".")  # As in blocks.0.mlp.up.weight.lora_a.
        theirs = models.LlamaFamily.weights[".".join(["blocks.{}", *path])].format(number)
        layer = model.model.get_submodule(theirs)
        layer.cast_input_dtype_enabled = False  # Autocast would only cast it back.
        adapter = layer.lora_A if name == "lora_a" else layer.lora_B
        adapter["default"].load_state_dict({"weight": torch.tensor(array.T)})
    return adapted


def train(workload: Training, folder: Path, gpu: bool, liger: bool = False) -> Runner:
    device = choose_device(gpu)
    model = _load(folder, device)
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    if workload.has_lora:
        model = _with_adapters(model, folder)
    inputs, targets = (torch.tensor(x, device=device) for x in workload.batch())
    given = {"labels": targets.long()}
    if inputs.ndim == 4:
        model = model.to(memory_format=torch.channels_last)
        given["pixel_values"] = inputs.to(memory_format=torch.channels_last)
    elif workload.is_language_model:
        given |= {"input_ids": inputs.long(), "shift_labels": given["labels"], "use_cache": False}
    else:
        given |= {"input_ids": inputs.long(), "attention_mask": inputs != 0}
    return Runner(model.train(), lambda: model(**given).loss, workload.precision, not liger, gpu)


def decode(workload: Decoding, folder: Path, gpu: bool) -> Repeated:
    """On a GPU, a static cache makes `generate` compile its step, with CUDA graphs."""
    device = choose_device(gpu)
    model, prompt = _load(folder, device), torch.tensor(workload.prompt(), device=device).long()
    options = {"max_new_tokens": workload.steps, "cache_implementation": "static"}
    options |= {"attention_mask": torch.ones_like(prompt), "eos_token_id": None}
    if workload.temperature:
        options |= {"do_sample": True, "temperature": workload.temperature, "top_k": None}

    def step() -> int:
        tokens = model.generate(prompt, **options)
        assert tokens.shape[1] == prompt.shape[1] + workload.steps
        return int(tokens.sum())

    start = time.perf_counter()
    step()
    peak = torch.cuda.max_memory_allocated if gpu else lambda: None
    return Repeated(step, time.perf_counter() - start, peak_device_bytes=peak)
