"""Random inputs for single kernels, on whichever device a back end uses."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from seriatim.cluster.cli.gpu_check.models import worker_config
from seriatim.kernels.interface import AttentionMetadata, Kernels, KVCache, Logprobs, Routing, SamplingState
from seriatim.kernels.matrices import MXFP4_GROUP, FourBit, int4_scales
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.base import Device
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import NewSequenceData, SchedulerOutput
from seriatim.workers.runner.sequence_states import SequenceStates

BLOCK_SIZE = 16


def ints(kernels: Kernels, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(kernels.device)


def poisoned(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype or kernels.activation_dtype, device=kernels.device)


def matrix(kind: str, columns: int, depth: int, seed: int = 0) -> Tensor | FourBit:
    """On the host, and the same for the same arguments.

    `kind` is a dtype's name, mxfp4, int4, inexact (int4 whose scales bfloat16 would round), or shuffled
    (those in act-order).
    """
    seeded = torch.Generator().manual_seed(seed)
    if kind not in ("int4", "inexact", "shuffled", "mxfp4"):
        weights: Tensor = torch.randn(columns, depth, generator=seeded) * depth**-0.5
        return weights.to(getattr(torch, kind))
    words = torch.randint(-(2**31), 2**31, (columns, depth // 8), generator=seeded).int()
    if kind == "mxfp4":
        exponents = torch.randint(119, 122, (columns, depth // MXFP4_GROUP), generator=seeded)
        return FourBit(words, exponents.byte(), MXFP4_GROUP, is_mxfp4=True)
    groups = (columns, -(-depth // 128))
    factors = (torch.rand(groups, generator=seeded) + 1) / 400
    factors = factors.bfloat16() if kind == "int4" else factors
    scales = int4_scales(factors.half(), torch.randint(16, groups, generator=seeded).int())
    order = torch.randperm(depth, generator=seeded).int() if kind == "shuffled" else None
    return FourBit(words, scales, 128, order)


def routing(kernels: Kernels, tokens: int, k: int, num_experts: int) -> Routing:
    """Unwritten, for a rank that holds every expert."""
    ids, pairs, starts = (ints(kernels, [0] * size) for size in (tokens * k, tokens * k, num_experts + 1))
    weights = poisoned(kernels, tokens, k, dtype=torch.float32)
    return Routing(num_experts, 0, ids.view(tokens, k), weights, pairs, starts)


def paged(
    kernels: Kernels, spec: ModelSpec, dtype: torch.dtype, sequences: int, length: int
) -> tuple[KVCache, Tensor]:
    """An unwritten cache for so many sequences, and block tables that scatter them over it."""
    count = sequences * -(-length // BLOCK_SIZE)
    tables = ints(kernels, [index * 7919 % count for index in range(count)]).view(sequences, -1)
    return kernels.new_cache(count, BLOCK_SIZE, spec.num_kv_heads, spec.head_dim, dtype), tables


def batch(kernels: Kernels, tables: Tensor, spans: Sequence[range]) -> AttentionMetadata:
    """Sequence i computes the positions of span i. They are all decodes, or all prompts."""
    decodes = len(spans) if all(len(span) == 1 for span in spans) else 0
    return AttentionMetadata(
        ints(kernels, [seq_index for seq_index, span in enumerate(spans) for _ in span]),
        ints(kernels, [position for span in spans for position in span]),
        ints(kernels, [0, *accumulate(map(len, spans))]),
        tables,
        ints(kernels, [decodes, len(spans)]),
        max_decodes=decodes,
        max_prompts=len(spans) - decodes,
    )


def sampling_state(
    device: Device, spec: ModelSpec, history: int, settings: Sequence[dict[str, Any]]
) -> SamplingState:
    """One sequence for each of the settings, half of whose history is its prompt."""
    seq_indices = SequenceStates(
        worker_config(spec, max_num_seqs=len(settings), max_model_len=history + 1), device
    )
    tokens = tuple(index * index % spec.vocab_size for index in range(history))
    new_seqs = tuple(
        NewSequenceData(
            seq_index,
            seq_index,
            0,
            tokens,
            history // 2,
            0,
            0,
            seq_index % 3,
            SamplingParams(1, seed=-seq_index, **given),
        )
        for seq_index, given in enumerate(settings)
    )
    seq_indices.take(SchedulerOutput(0, new_seqs, ()))
    return seq_indices.sampling


def logprobs(kernels: Kernels, rows: int, top: int) -> Logprobs:
    def buffer(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.full((rows, *shape), -1, dtype=dtype, device=kernels.device)

    return Logprobs(
        buffer(torch.float32), buffer(torch.int32), buffer(torch.int32, top), buffer(torch.float32, top)
    )
