"""Runs a model over one whole sequence, with no runner and no scheduler."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata
from seriatim.kernels.recurrent import NO_SLOT
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.models.causal_lm import CausalLM


def logits_of(model: CausalLM, tokens: list[int]) -> Tensor:
    """[tokens, vocabulary], with the bits that a server gives. The model's token budget must hold them."""
    config = model.config
    if not 0 < len(tokens) <= min(config.max_num_batched_tokens, config.max_model_len):
        raise ValueError(f"{len(tokens)} tokens do not fit in one pass")

    count = len(tokens)
    metadata, num_blocks = whole_sequences([count], config, model.kernels.device)
    model.forget_buffers()
    ids = torch.tensor(tokens, dtype=torch.int32, device=model.kernels.device)
    model.forward(ids, metadata, model.new_caches(num_blocks), states=model.new_states(1))
    model.forget_buffers()
    return torch.cat(
        [model.logits(rows).clone() for rows in metadata[0].positions.split(config.max_logit_rows)]
    )


def whole_sequences(
    lengths: Sequence[int], config: WorkerConfig, device: torch.device
) -> tuple[list[AttentionMetadata], int]:
    """The metadata of one pass over all of several sequences, and how many blocks it uses."""

    def ints(values: Any) -> Tensor:
        return torch.as_tensor(values).to(device, torch.int32)

    sizes = torch.tensor(lengths)
    firsts = torch.tensor([0, *accumulate(-(-length // config.block_size) for length in lengths)])
    table = firsts[:-1, None] + torch.arange(-(-max(lengths) // config.block_size))
    positions = ints(torch.cat([torch.arange(length) for length in lengths]))
    shared = (ints(torch.repeat_interleave(sizes)), positions, ints([0, *accumulate(lengths)]))
    counts = ints([0, len(lengths)])
    slots = ints(torch.full((len(positions), 3), NO_SLOT))
    each = int(firsts[-1])
    tables = [ints(table + index * each) for index in range(len(config.spec.table_windows))]
    return [
        AttentionMetadata(*shared, own, counts, 0, len(lengths), None, slots) for own in tables
    ], each * len(tables)
