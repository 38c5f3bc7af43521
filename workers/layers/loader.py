"""Reads one rank's share of a layer's weights under their published names, and packs it for the kernels."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seriatim.kernels.interface import Kernels, Rope
from seriatim.kernels.lora import Lora
from seriatim.kernels.matrices import Linear
from seriatim.workers.config.cache import CacheLayout
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.distributed.sharding import Sharding
from seriatim.workers.errors import StartupError
from seriatim.workers.layers.buffers import Workspace
from seriatim.workers.layers.dense import Dense, LoraSite, Part
from seriatim.workers.layers.rope import make_rope
from seriatim.workers.loader.projections import Projection, fuse, read_projection
from seriatim.workers.loader.quantization.base import Shape
from seriatim.workers.loader.quantization.registry import method_of
from seriatim.workers.loader.reader import Weights


class Keeper:
    """Packs what a loader reads, and notes it, for the warm-up and for the next version of the weights."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.linears: list[Linear] = []
        self.stacks: list[Linear] = []
        self.tensors: list[Tensor] = []

    def linear(self, projection: Projection, is_gated: bool) -> Linear:
        pack = self.kernels.pack_gate_up if is_gated else self.kernels.pack_linear
        self.linears.append(pack(*projection))
        return self.linears[-1]

    def stack(self, projections: Iterable[Projection], count: int) -> Linear:
        self.stacks.append(self.kernels.pack_experts(projections, count))
        return self.stacks[-1]

    def tensor(self, values: Tensor) -> Tensor:
        self.tensors.append(values.contiguous().to(self.kernels.device, torch.float32))
        return self.tensors[-1]


class LayerLoader:
    """What a layer's constructor is given."""

    def __init__(
        self,
        weights: Weights,
        config: WorkerConfig,
        sharding: Sharding,
        rank: int,
        workspace: Workspace,
        keeper: Keeper,
        layout: CacheLayout | None = None,
    ) -> None:
        self.weights = weights
        self.config = config
        self.spec = config.spec
        self.sharding = sharding
        self.rank = rank
        self.num_ranks = len(sharding.hidden)
        self.workspace = workspace
        self.keeper = keeper
        self.kernels = keeper.kernels
        self.layout = layout or config.spec.cache_layout
        self.lora_sites: list[LoraSite] = []

    def vector(self, name: str, size: int, own: range | None = None, offset: float = 0) -> Tensor:
        """In float32, and whole unless `own` says which part."""
        own = own or range(size)
        values = self.weights.take(name, (size,))[own.start : own.stop]
        return self.keeper.tensor(values.float() + offset if offset else values)

    def rope(self, **changes: Any) -> Rope:
        """The tables of a layer whose rope differs from the spec's in these fields."""
        make = partial(
            make_rope, replace(self.spec, **changes), self.config.max_model_len, self.kernels.device
        )
        return self.workspace.shared(("rope", *changes.items()), make)

    def read(self, name: str, shape: Shape, own: range, biased: bool = False) -> Projection:
        return read_projection(self.weights, method_of(self.spec), name, shape, own, biased)

    def linear(self, name: str, shape: Shape, own: range, biased: bool = False) -> Linear:
        """The outputs `own` of a layer whose whole `shape` is outputs by inputs. It takes no adapter."""
        return self.keeper.linear(self.read(name, shape, own, biased), False)

    def dense(
        self,
        *given: tuple[str, int, range],
        biased: bool = False,
        is_gated: bool = False,
        depth: int | None = None,
    ) -> Dense:
        """Projections of the hidden state, each given by its name, its full width and this rank's outputs."""
        depth = depth or self.spec.hidden_size
        parts = tuple(Part(*each) for each in given)
        read = fuse([self.read(name, (width, depth), own, biased) for name, width, own in parts])
        weights = tuple(self.keeper.linear(each, is_gated and len(read) == 1) for each in read)
        buffers = tuple(self.workspace.buffer("part", each.out_features) for each in weights if len(read) > 1)
        if lora := self.lora(parts, depth, 1):
            self.lora_sites.append(LoraSite(lora, parts))
        return Dense(weights, buffers, lora)

    def lora(
        self, parts: tuple[Part, ...], depth: int, units_per_slot: int, rank_factor: int = 1
    ) -> Lora | None:
        """The slots are the workspace's, so adapters stay in them when the weights change."""
        if (limits := self.config.lora) is None:
            return None
        shape = (limits.num_slots * units_per_slot, [len(part.own) for part in parts], depth)
        dtype = getattr(torch, self.config.dtype)
        make = partial(Lora.empty, *shape, limits.max_rank * rank_factor, dtype, self.kernels.device)
        return self.workspace.shared((parts, depth, rank_factor), make)

    def experts(self, name: str, read: Callable[[int], Projection]) -> Linear:
        """One projection of all the experts that this rank holds."""
        ids = self.sharding.experts[self.rank].ids
        try:
            return self.keeper.stack(map(read, ids), len(ids))
        except ValueError as error:
            raise StartupError(f"{name}: {error}") from None
