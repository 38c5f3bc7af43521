"""LoRA adapters as PEFT saves them, with B matrices that are not zero."""

from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def base_of(model):
    twin = Path(model, "widened")
    return AutoModelForCausalLM.from_pretrained(twin if twin.exists() else model, dtype=torch.float32)


def build(folder, model, seed=0, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS, **options})
    adapted = peft.get_peft_model(base_of(model), config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    adapted.save_pretrained(folder)
    return folder


def oracle(model, adapter):
    return peft.PeftModel.from_pretrained(base_of(model), adapter)


def three(folder, model):
    """Settings for a server with unlike adapters."""
    options = {
        "a": {},
        "b": {"r": 16, "target_modules": ["q_proj", "v_proj"]},
        "c": {"r": 7, "use_rslora": True},
    }
    modules = [f"{name}={build(folder / name, model, ord(name), **own)}" for name, own in options.items()]
    return {"enable_lora": True, "lora_modules": modules}
