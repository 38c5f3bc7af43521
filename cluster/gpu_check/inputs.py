"""Random inputs for single kernels, on whichever device a back end uses."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from gpu_sections.shapes import worker_config
from torch import Tensor

from seriatim.kernels.interface import Batch, Kernels, KVCache, Logprobs, Routing, SamplingState
from seriatim.kernels.matrices import MXFP4_GROUP, FourBit, int4_scales
from seriatim.workers.devices.base import Device
from seriatim.workers.models.spec import ModelSpec
from seriatim.workers.params import SamplingParams
from seriatim.workers.plan import Admission, Plan
from seriatim.workers.seats import Seats

BLOCK_SIZE = 16


def ints(kernels: Kernels, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(kernels.device)


def noise(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or kernels.activation_dtype, device=kernels.device).normal_()


def poisoned(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype or kernels.activation_dtype, device=kernels.device)


def matrix(kind: str, columns: int, depth: int, seed: int = 0) -> Tensor | FourBit:
    """On the host, and the same for the same arguments. `kind` is a dtype's name, int4, shuffled or mxfp4."""
    seeded = {"generator": torch.Generator().manual_seed(seed)}
    if kind not in ("int4", "shuffled", "mxfp4"):
        return (torch.randn(columns, depth, **seeded) * depth**-0.5).to(getattr(torch, kind))
    words = torch.randint(-(2**31), 2**31, (columns, depth // 8), **seeded).int()
    if kind == "mxfp4":
        return FourBit(
            words, torch.randint(119, 122, (columns, depth // MXFP4_GROUP), **seeded).byte(), MXFP4_GROUP
        )
    groups = (columns, -(-depth // 128))
    scales = int4_scales(
        (torch.rand(groups, **seeded) / 200).half(), torch.randint(16, groups, **seeded).int()
    )
    return FourBit(words, scales, 128, torch.randperm(depth, **seeded).int() if kind == "shuffled" else None)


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


def batch(kernels: Kernels, tables: Tensor, spans: Sequence[range]) -> Batch:
    """Seat i computes the positions of span i."""
    return Batch(
        ints(kernels, [seat for seat, span in enumerate(spans) for _ in span]),
        ints(kernels, [position for span in spans for position in span]),
        ints(kernels, [0, *accumulate(map(len, spans))]),
        tables,
        num_decodes=len(spans) if all(len(span) == 1 for span in spans) else 0,
    )


def sampling_state(
    device: Device, spec: ModelSpec, history: int, settings: Sequence[dict[str, Any]]
) -> SamplingState:
    """One seat for each of the settings, half of whose history is its prompt."""
    seats = Seats(worker_config(spec, max_num_seqs=len(settings), max_model_len=history + 1), device)
    tokens = tuple(index * index % spec.vocab_size for index in range(history))
    admissions = tuple(
        Admission(seat, seat, 0, tokens, history // 2, 0, 0, seat % 3, SamplingParams(1, seed=-seat, **given))
        for seat, given in enumerate(settings)
    )
    seats.take(Plan(0, admissions, ()))
    return seats.sampling


def logprobs(kernels: Kernels, rows: int, top: int) -> Logprobs:
    def buffer(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.full((rows, *shape), -1, dtype=dtype, device=kernels.device)

    return Logprobs(
        buffer(torch.float32), buffer(torch.int32), buffer(torch.int32, top), buffer(torch.float32, top)
    )
