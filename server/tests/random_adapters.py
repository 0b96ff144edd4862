"""LoRA adapters with random weights, built and saved by PEFT."""

import copy

import peft
import torch


def save_random_adapter(base, directory, seed=0, safe_serialization=True, **settings):
    """Returns a copy of `base` with the adapter."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(directory, safe_serialization, save_embedding_layers=False)
    return model
