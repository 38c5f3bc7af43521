"""A LoRA adapter for a trainer to start from: zeros for B, as PEFT has it."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from seriatim.workers.errors import StartupError
from seriatim.workers.layers.dense import LoraSite

PREFIX = "base_model.model."


def new_adapter(
    sites: Sequence[LoraSite], rank: int, targets: Collection[str] | None, seed: int
) -> dict[str, Tensor]:
    """By PEFT's names.

    It covers the projections whose names end in one of `targets`, or all but the experts'.
    """
    draw = torch.Generator().manual_seed(seed)
    shapes = {
        part.name: (site.lora.a.shape[2], part.width)
        for site in sites
        if site.experts is None
        for part in site.parts
    }
    names = {name: name.rpartition(".")[2] for name in shapes}
    if unknown := sorted(set(targets or ()) - set(names.values())):
        known = ", ".join(dict.fromkeys(names.values()))
        raise StartupError(f"the model has no projection {unknown[0]} for a new adapter; these are: {known}")
    tensors = {}
    for name, (depth, width) in shapes.items():
        if targets is None or names[name] in targets:
            uniform = 2 * torch.rand(rank, depth, generator=draw) - 1
            tensors[f"{PREFIX}{name}.lora_A.weight"] = uniform / math.sqrt(depth)
            tensors[f"{PREFIX}{name}.lora_B.weight"] = torch.zeros(width, rank)
    return tensors
