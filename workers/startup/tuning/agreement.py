"""Checks that a GPU's tiles give the same bits, and takes away those that do not.

Outputs are kept in float32, so that no rounding hides a difference between two matrix instructions.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata
from seriatim.kernels.triton.attention import SPLIT
from seriatim.kernels.triton.tiles import LinearTile
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.distributed.collectives import gather_ints
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.tuning.trial import MatmulTrial, if_it_builds, noise, same_bits

TOKENS = 130  # More than the tallest tile has rows.
REPEATS = 3
_ATTENDED = range(SPLIT.value - 2, SPLIT.value + 2)
_PREFILL = "prefill attention"


class Probe(NamedTuple):
    """One tile's result, and the one that it has to equal."""

    kernel: str
    tile: LinearTile | None  # None for attention, where prefill is compared with decode.
    result: Callable[[], Tensor]
    expected: Callable[[], Tensor]

    def fails(self) -> bool:
        expected = self.expected()
        results = (if_it_builds(self.result) for _ in range(REPEATS))
        return not all(result is not None and same_bits(result, expected) for result in results)


def _matmul_probes(gpu: Gpu) -> list[Probe]:
    """Every tile of each kernel that the model uses, on one weight in each of its formats."""
    kernels = gpu.kernels
    trials: dict[tuple[str, str], list[Probe]] = {}
    for matmul, weights in kernels.matmuls.items():
        if (kind := (matmul.kernel, matmul.weights)) not in trials:
            plain = matmul._replace(tokens=TOKENS, gate="", float32_out=True)
            trial = MatmulTrial(kernels, plain, list(weights.values()))
            *others, smallest = kernels.tiles.usable(plain)
            expected = partial(trial.result, smallest)
            trials[kind] = [
                Probe(matmul.kernel, tile, partial(trial.result, tile), expected) for tile in others
            ]
    return [probe for probes in trials.values() for probe in probes]


def _attention_probe(gpu: Gpu, runner: ModelRunner, window: int | None) -> Probe:
    """A few tokens on either side of a split's end, as a prompt and as decodes."""
    kernels = gpu.kernels
    config = runner.config
    count = len(_ATTENDED)
    blocks = -(-_ATTENDED.stop // config.block_size)
    shape = (blocks, config.block_size, runner.model.num_kv_heads, config.spec.head_dim)
    cache = kernels.new_cache(*shape, kernels.activation_dtype)
    cache.keys.normal_()
    cache.values.normal_()
    queries = noise(kernels, count, runner.model.num_heads * config.spec.head_dim)

    def ints(values: Sequence[int]) -> Tensor:
        return gpu.upload(np.array(values, np.int32))

    def attend(starts: Sequence[int], decodes: int) -> Tensor:
        sequences = len(starts) - 1
        places = (ints([0] * count), ints(_ATTENDED), ints(starts), ints(range(blocks))[None])
        batch = AttentionMetadata(*places, ints([decodes, sequences]), decodes, sequences - decodes)
        out = torch.zeros(queries.shape, dtype=torch.float32, device=kernels.device)
        kernels.attention(queries, cache, batch, config.spec.head_dim**-0.5, out, window)
        return out

    return Probe(_PREFILL, None, partial(attend, [0, count], 0), partial(attend, range(count + 1), count))


def find_disagreements(gpu: Gpu, runner: ModelRunner) -> set[tuple[str, LinearTile | None]]:
    """The kernels and tiles that fail on any rank. `kernels.matmuls` must hold the model's."""
    probes = _matmul_probes(gpu)
    probes += [_attention_probe(gpu, runner, window) for window in runner.config.spec.table_windows]
    with gpu.kernels.compiling():
        for probe in probes:
            probe.result()
            probe.expected()
    failed = {(probe.kernel, probe.tile) for probe in probes if probe.fails()}
    # Shards differ in shape, so not every rank has the same probes. They all have the same list of tiles.
    listed: list[tuple[str, LinearTile | None]] = [(_PREFILL, None), *gpu.kernels.tiles.everything()]
    verdicts = gather_ints(runner.communicator, gpu, [each in failed for each in listed])
    return {each for each, by_rank in zip(listed, verdicts.T, strict=True) if by_rank.any()}


def _tallest(tiles: Sequence[LinearTile]) -> list[LinearTile]:
    return [tile for tile in tiles if tile.rows == max(each.rows for each in tiles)]


def keep_agreeing_tiles(gpu: Gpu, runner: ModelRunner) -> list[str]:
    """Narrow the kernels' tiles until they agree. Returns a warning for each step that this took."""
    kernels = gpu.kernels
    warnings = []
    while odd := find_disagreements(gpu, runner):
        names = ", ".join(sorted(f"{kernel} {tile}" if tile else kernel for kernel, tile in odd))
        finding = (
            f"On this GPU, these kernels do not build or give other bits than their smallest tile: {names}"
        )
        # If no tall tile of some kernel is left, the newer matrix instruction is the likely cause.
        has_no_tall = any(
            tile is None or all((kernel, each) in odd for each in _tallest(kernels.tiles.allowed(kernel)))
            for kernel, tile in odd
        )
        if has_no_tall and kernels.may_use_newer_mma:
            kernels.hold_to_mma_sync()
            warnings.append(f"{finding}. Every kernel now uses mma.sync, which slows prefill")
            continue
        was_narrowed = kernels.tiles.identity()
        for kernel, tile in odd:
            if tile is None:
                kernels.tiles.prefills_as_decode = True
            else:
                kernels.tiles.exclude(kernel, tile)
        if kernels.tiles.identity() == was_narrowed:
            break  # Nothing is left to take away. The warm-up decides whether it reaches a reply.
        warnings.append(f"{finding}. They are left out")
    return warnings
