"""A LoRA adapter for the tiny Llama, in peft's format, where peft is not installed."""

import json

import torch
from safetensors.torch import save_file


def save_adapter(folder, base, *, width=64, module="model.layers.0.self_attn.q_proj", **config):
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    factors = {"A": torch.randn(4, width), "B": torch.randn(width, 4)}
    tensors = {f"base_model.model.{module}.lora_{name}.weight": each for name, each in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(base)} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
