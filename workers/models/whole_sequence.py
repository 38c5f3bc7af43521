"""Runs a model over one whole sequence, with no runner, no scheduler and no cache that outlasts a layer."""

import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata
from seriatim.workers.models.causal_lm import CausalLM


def logits_of(model: CausalLM, tokens: list[int]) -> Tensor:
    """[tokens, vocabulary], with the bits that a server gives. The model's token budget must hold them."""
    config = model.config
    if not 0 < len(tokens) <= min(config.max_num_batched_tokens, config.max_model_len):
        raise ValueError(f"{len(tokens)} tokens do not fit in one pass")

    def ints(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=model.kernels.device)

    count = len(tokens)
    num_blocks = -(-count // config.block_size)
    positions = ints(range(count))
    table = ints([range(num_blocks)])
    metadata = AttentionMetadata(ints([0] * count), positions, ints([0, count]), table, ints([0, 1]), 0, 1)
    # A layer reads only what it has just stored, so layers of one kind can all use the same tensor.
    layout = config.spec.cache_layout
    shape = (num_blocks, config.block_size, model.num_kv_heads)
    dtype = getattr(torch, config.dtype)
    scratch = {each: each.allocate(model.kernels, *shape, dtype) for each in set(layout.tensors)}

    model.forget_buffers()
    model.forward(
        ints(tokens), [metadata] * len(layout.table_windows), [scratch[each] for each in layout.tensors]
    )
    model.forget_buffers()
    return torch.cat([model.logits(rows).clone() for rows in positions.split(config.max_logit_rows)])
