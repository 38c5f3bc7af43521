"""Running every kernel once, so that no request waits for a compiler."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata, Kernels, Logprobs, Rope, Routing, SamplingState
from seriatim.kernels.matrices import Linear

_WIDTH = 16


def warm_up(kernels: Kernels, dtype: torch.dtype, cache_dtype: torch.dtype | None = None) -> None:
    """One token through a one-head toy. It needs no weights and no other rank."""

    def zeros(kind: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(1, *shape, dtype=kind, device=kernels.device)

    x, y, gate_up, qkv = (zeros(kernels.activation_dtype, _WIDTH * factor) for factor in (1, 1, 2, 3))
    index = zeros(torch.int32)
    angles = zeros(torch.float32, _WIDTH // 2)
    zero_and_one = torch.cat([index, index + 1])
    batch = AttentionMetadata(index, index, zero_and_one, zeros(torch.int32, 1), zero_and_one, 0, 1)
    weight = kernels.pack_linear(torch.zeros(_WIDTH, _WIDTH, dtype=dtype))
    cache = kernels.new_cache(1, _WIDTH, 1, _WIDTH, cache_dtype or dtype)
    kernels.embed(index, weight, 0, x)
    kernels.add_rms_norm(x, None, zeros(torch.float32, _WIDTH)[0], 1.0, y)
    kernels.linear(x, weight, y)
    kernels.rope_and_cache(qkv, None, Rope(angles, angles), batch, cache, x)
    kernels.attention(x, cache, batch, 1.0, y)
    kernels.silu_and_mul(gate_up, y)

    logits = zeros(torch.float32, _WIDTH)
    scores = zeros(torch.float32, _WIDTH)
    table = zeros(torch.int32, 1)
    fields = {field.name: zeros(torch.float32) for field in dataclasses.fields(SamplingState)}
    fields |= dict.fromkeys(("prompt_len", "choice", "top_k", "num_biases"), index)
    fields |= {"history": table, "bias_ids": table, "bias_values": logits}
    fields |= {"vocab_limit": index + 1, "seed": zeros(torch.int64)}
    state = SamplingState(**fields)
    token = zeros(torch.int32)
    kernels.adjust_logits(logits, index, index, state, scores)
    kernels.apply_mask(scores, index, table, _WIDTH)
    kernels.sample(scores, index, index, state, token)
    kernels.logprobs(logits, index, index, Logprobs(zeros(torch.float32), token, table, scores))


def warm_up_weights(kernels: Kernels, lone: Iterable[Linear], stacks: Iterable[Linear]) -> None:
    """One token through one of a model's weights in each format, and through the mix if it has experts."""

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=kernels.device)

    def one_of_each(weights: Iterable[Linear]) -> Iterable[Linear]:
        return {tuple(tensor.dtype for tensor in each.tensors.values()): each for each in weights}.values()

    for weight in one_of_each(lone):
        x = zeros(1, weight.in_features, dtype=kernels.activation_dtype)
        kernels.linear(x, weight, zeros(1, weight.out_features))
    for weight in one_of_each(stacks):
        held = len(weight.packed)
        x = zeros(1, weight.in_features, dtype=kernels.activation_dtype)
        ids, pairs, starts = (zeros(*shape, dtype=torch.int32) for shape in [(1, 1), (1,), (held + 1,)])
        routing = Routing(held, 0, ids, zeros(1, 1), pairs, starts)
        outputs, mixed = zeros(2, 1, weight.out_features)
        kernels.route(zeros(1, held), True, routing)
        kernels.expert_linear(x, weight, routing, None, outputs)
        kernels.mix_experts(outputs, routing, range(1), mixed)
        kernels.add_subtrees(mixed[None], pairs, outputs)
