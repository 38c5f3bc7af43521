"""Random inputs for single kernels, on whichever device a back end uses."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from gpu_sections.shapes import worker_config
from seriatim.kernels.interface import Batch, Kernels, KVCache, Logprobs, SamplingState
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
