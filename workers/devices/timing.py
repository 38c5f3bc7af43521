"""Timing work on the GPU, without the host's cost of launching it."""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from seriatim.workers.devices.base import Device

_PAST_L2_BYTES = 256 << 20
LEAST_CALLS = 4  # In one replay.
ROUNDS = 3


def copies_past_l2(size_bytes: int) -> int:
    """How many copies of an input must take turns for each to come from memory, as it does in a model."""
    return 1 if size_bytes < 1 << 20 else min(64, -(-_PAST_L2_BYTES // size_bytes))


def microseconds(gpu: Device, work: Callable[..., object], *turns: Any) -> float:
    """The median time of `work(turn)`, or of `work()` if there are no turns, as a graph replays it."""
    calls = [partial(work, turn) for turn in turns] or [partial(work)]
    calls *= -(-LEAST_CALLS // len(calls))
    (replay,) = gpu.capture([lambda: [call() for call in calls]])
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    # The first replay is not timed. The others are queued behind it, and wait for no launch.
    for mark in marks:
        replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(
        1000 * float(start.elapsed_time(end)) / len(calls) for start, end in pairwise(marks)
    )


def bytes_per_microsecond(gpu: Device) -> float:
    """Of a large copy, counting reads and writes."""
    size = min(1 << 30, torch.cuda.mem_get_info()[0] // 64)
    source, target = (torch.empty(size, dtype=torch.uint8, device=gpu.kernels.device) for _ in range(2))
    return 2 * size / microseconds(gpu, partial(target.copy_, source.random_()))
