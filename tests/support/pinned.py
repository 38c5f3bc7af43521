"""Checkpoints whose every byte is the same on any machine, and the digest of what a server makes of one."""

import hashlib
import json
import shutil
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file

_PROMPT = [(7919 * index + 13) % 300 + 3 for index in range(150)]
_SAMPLED = {"prompt": _PROMPT, "seed": 3, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}
_SAMPLED["return_tokens_as_token_ids"] = True
SCORED = _SAMPLED | {"echo": True, "n": 2}
SAMPLER = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1.7, "seed": -(2**63)},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.2},
    "penalties": {"repetition_penalty": 1.4, "frequency_penalty": 0.6, "presence_penalty": -0.4},
    "bias": {"logit_bias": {"70": 4, "71": 3.5}},
    "masks": {"allowed_token_ids": list(range(66, 90))},
}
SAMPLER = {name: _SAMPLED | fields for name, fields in SAMPLER.items()}


def _redrawn(name, tensor, is_symmetric):
    """From integers, since torch's normal numbers depend on the CPU's vector width."""
    draw = np.random.default_rng(zlib.crc32(name.encode()))

    def integers(low, high):
        return torch.from_numpy(draw.integers(low, high, tuple(tensor.shape)))

    if name.endswith("g_idx") or (name.endswith("qzeros") and is_symmetric) or not tensor.any():
        return tensor
    if name.endswith("_scales"):
        return integers(120, 123)
    if name.endswith(".scales"):
        return integers(64, 128) / 2**12
    if not tensor.is_floating_point():
        return integers(torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max)
    return integers(-(2**20), 2**20) / 2**22 + float("norm" in name)


def with_pinned_weights(checkpoint, folder):
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors", "widened"))
    is_symmetric = json.loads((folder / "config.json").read_text()).get("quantization_config", {}).get("sym")
    for path in checkpoint.glob("*.safetensors"):
        tensors = load_file(path).items()
        redrawn = {name: _redrawn(name, tensor, is_symmetric).to(tensor.dtype) for name, tensor in tensors}
        save_file(redrawn, folder / path.name)
    return folder


def digest_of(api, body):
    choices = api.ask(body)["choices"]
    seen = [
        [each["logprobs"][key] for key in ("tokens", "token_logprobs", "top_logprobs")] for each in choices
    ]
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:16]
