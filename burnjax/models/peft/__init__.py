"""PEFT's LoRA adapters: `adapter_config.json` and `adapter_model.safetensors`."""
