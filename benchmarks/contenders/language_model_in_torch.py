"""A pretrained language model in transformers and PEFT."""

from typing import Any

import torch
import transformers

from benchmarks.contenders.repeated import Repeated
from benchmarks.workloads import LEARNING_RATE, LORA_RANK, WEIGHT_DECAY


def _load(name: str, dtype: str = "float32") -> Any:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def lora(name: str, batch: Any) -> Repeated:
    import peft

    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
    model, tokens = peft.get_peft_model(_load(name), config).train(), torch.tensor(batch).long()
    adapters = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(adapters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step() -> float:
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return Repeated(step)


def decode(name: str, prompt: Any, steps: int, dtype: str = "float32") -> Repeated:
    model, tokens = _load(name, dtype), torch.tensor(prompt).long()
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None}

    @torch.inference_mode()
    def step() -> int:
        drawn = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        assert drawn.shape[1] == tokens.shape[1] + steps
        return int(drawn.sum())

    return Repeated(step)
