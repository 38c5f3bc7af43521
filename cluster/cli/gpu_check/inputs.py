"""Random inputs for single kernels, on whichever device a back end uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from seriatim.cluster.cli.gpu_check.models import worker_config
from seriatim.kernels.interface import AttentionMetadata, Kernels, KVCache, Logprobs, Routing, SamplingState
from seriatim.kernels.matrices import MXFP4_GROUP, NVFP4_GROUP, Encoding, Quantized, int4_scales, int8_scales
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.base import Device
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import NewSequenceData, SchedulerOutput
from seriatim.workers.runner.sequence_states import SequenceStates

BLOCK_SIZE = 16
# Every way in which a kernel widens a code. bfloat16 would round an inexact one's scales.
QUANTIZED_KINDS = (
    *("int4", "inexact int4", "mxfp4", "nvfp4"),
    *("fp8", "inexact fp8", "fp8 by row", "int8", "inexact int8", "int8 by row"),
    *("asymmetric int8", "inexact asymmetric int8"),
)


def drawn(*shape: int) -> Tensor:
    """On the host, and the same for the same shape."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@dataclass(frozen=True)
class Side:
    """One back end's run of a check. Both sides draw the same numbers, rounded to the model's dtype."""

    device: Device
    spec: ModelSpec
    dtype: torch.dtype

    @property
    def kernels(self) -> Kernels:
        return self.device.kernels

    def draw(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1) -> Tensor:
        rounded = (drawn(*shape) * scale).to(self.dtype)
        return rounded.to(self.kernels.device, dtype or self.kernels.activation_dtype)


def ints(kernels: Kernels, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(kernels.device)


def poisoned(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype or kernels.activation_dtype, device=kernels.device)


def matrix(kind: str, columns: int, depth: int, seed: int = 0) -> Tensor | Quantized:
    """On the host, and the same for the same arguments.

    `kind` is a dtype's name, one of `QUANTIZED_KINDS`, or shuffled (inexact int4 in act-order).
    """
    seeded = torch.Generator().manual_seed(seed)
    if kind == "shuffled":
        order = torch.randperm(depth, generator=seeded).int()
        return replace(_quantized("inexact int4", columns, depth, seeded), order=order)
    if kind in QUANTIZED_KINDS:
        return _quantized(kind, columns, depth, seeded)
    weights: Tensor = torch.randn(columns, depth, generator=seeded) * depth**-0.5
    return weights.to(getattr(torch, kind))


def _quantized(kind: str, columns: int, depth: int, seeded: torch.Generator) -> Quantized:
    encoding = Encoding(kind.removeprefix("inexact ").removesuffix(" by row"))

    def integers(low: int, high: int, width: int) -> Tensor:
        return torch.randint(low, high, (columns, width), generator=seeded, dtype=torch.uint8)

    codes = integers(0, 256, depth) if encoding.bits == 8 else integers(0, 256, depth // 2).view(torch.int32)
    if encoding is Encoding.MXFP4:
        return Quantized(encoding, codes, integers(119, 122, depth // MXFP4_GROUP), MXFP4_GROUP)
    if encoding is Encoding.NVFP4:
        row_scales = (torch.rand(columns, generator=seeded) + 1) / 400
        return Quantized(
            encoding, codes, integers(48, 64, depth // NVFP4_GROUP), NVFP4_GROUP, None, row_scales
        )
    group_size = depth if kind.endswith("by row") else 128
    groups = -(-depth // group_size)
    divisor = {Encoding.INT4: 400, Encoding.FP8: 40}.get(encoding, 6400)
    factors = (torch.rand(columns, groups, generator=seeded) + 1) / divisor
    scales = (factors if kind.startswith("inexact") else factors.bfloat16()).half().float()
    if encoding is Encoding.INT4:
        scales = int4_scales(scales, integers(0, 16, groups).int())
    elif encoding is Encoding.ASYMMETRIC_INT8:
        scales = int8_scales(scales, integers(0, 256, groups))
    return Quantized(encoding, codes & 0xBF if encoding is Encoding.FP8 else codes, scales, group_size)


def routing(kernels: Kernels, tokens: int, k: int, num_experts: int) -> Routing:
    """Unwritten, for a rank that holds every expert."""
    ids, pairs, starts = (ints(kernels, [0] * size) for size in (tokens * k, tokens * k, num_experts + 1))
    weights = poisoned(kernels, tokens, k, dtype=torch.float32)
    return Routing(num_experts, 0, ids.view(tokens, k), weights, pairs, starts)


def block_tables(kernels: Kernels, sequences: int, length: int) -> Tensor:
    """They scatter so many sequences over a cache that just holds them."""
    count = sequences * -(-length // BLOCK_SIZE)
    return ints(kernels, [index * 7919 % count for index in range(count)]).view(sequences, -1)


def paged(
    kernels: Kernels, spec: ModelSpec, dtype: torch.dtype, sequences: int, length: int
) -> tuple[KVCache, Tensor]:
    """An unwritten cache for so many sequences, and their block tables."""
    tables = block_tables(kernels, sequences, length)
    return kernels.new_cache(tables.numel(), BLOCK_SIZE, spec.num_kv_heads, spec.head_dim, dtype), tables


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
