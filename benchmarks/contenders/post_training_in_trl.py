"""Post-training with TRL's own trainers and batches. A call of `step` is one pass over the rows."""

import tempfile
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks import workloads
from benchmarks.contenders.repeated import Repeated


def _passes(cls: Any, config: Any, name: str, rows: list[dict], options: dict, **more: Any) -> Any:
    """Return the trainer, and a function that takes the steps that its `train` would."""
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    usual = {"use_cpu": True, "activation_checkpointing": False, "report_to": "none"}
    rank = workloads.POST_TRAINING_RANK
    trainer = cls(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        args=config(tempfile.gettempdir(), learning_rate=1e-6, **usual | options),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"),
        **more,
    )
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    model, loader = trainer.accelerator.prepare(trainer.model), trainer.get_train_dataloader()

    def one_pass() -> float:
        for batch in loader:
            loss = trainer.training_step(model, batch, None)
            trainer.optimizer.step()
            model.zero_grad()
        return loss.item()

    return trainer, one_pass


def chat(name: str, rows: list[dict], batch_size: int, settings: dict) -> Repeated:
    options = {"per_device_train_batch_size": batch_size} | settings
    return Repeated(_passes(trl.SFTTrainer, trl.SFTConfig, name, rows, options)[1])


def dpo(name: str, rows: list[dict], batch_size: int, settings: dict) -> Repeated:
    options = {"per_device_train_batch_size": batch_size} | settings
    return Repeated(_passes(trl.DPOTrainer, trl.DPOConfig, name, rows, options)[1])


def grpo(name: str, rows: list[dict], batch_size: int, settings: dict) -> Repeated:
    options = {
        "per_device_train_batch_size": batch_size * workloads.GROUP_SIZE,
        "num_generations": workloads.GROUP_SIZE,
        "max_completion_length": workloads.NEW_TOKENS,
        "beta": workloads.KL_WEIGHT,
    }
    trainer, one_step = _passes(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        name,
        rows,
        options | settings,
        reward_funcs=workloads.brevity,
    )

    def step() -> float:
        one_step()
        return float(trainer._metrics["train"]["completions/mean_length"][-1])

    return Repeated(step)
