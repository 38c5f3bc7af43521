"""Reads one rank's share of a layer's weights under their published names, and packs it for the kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from seriatim.kernels.interface import Kernels
from seriatim.kernels.matrices import Linear
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.distributed.sharding import Sharding
from seriatim.workers.errors import StartupError
from seriatim.workers.layers.buffers import Workspace
from seriatim.workers.loader.projections import Projection, fuse, read_projection
from seriatim.workers.loader.quantization.base import Shape
from seriatim.workers.loader.quantization.registry import method_of
from seriatim.workers.loader.reader import Weights

# Projections of one input, with their outputs side by side. They are a single one wherever they can be fused.
Fused = tuple[Linear, ...]


class LayerLoader:
    """What a layer's constructor is given. It notes every weight that it packs, for the warm-up."""

    def __init__(
        self,
        weights: Weights,
        spec: ModelSpec,
        sharding: Sharding,
        rank: int,
        kernels: Kernels,
        max_tokens: int,
    ) -> None:
        self.weights = weights
        self.spec = spec
        self.sharding = sharding
        self.rank = rank
        self.kernels = kernels
        self.workspace = Workspace(kernels, rank, max_tokens)
        self.linears: list[Linear] = []
        self.expert_stacks: list[Linear] = []

    def vector(self, name: str, size: int, own: range | None = None) -> Tensor:
        """In float32, and whole unless `own` says which part."""
        own = own or range(size)
        return self.weights.take(name, (size,))[own.start : own.stop].to(self.kernels.device, torch.float32)

    def read(self, name: str, shape: Shape, own: range, biased: bool = False) -> Projection:
        return read_projection(self.weights, method_of(self.spec), name, shape, own, biased)

    def pack(self, projection: Projection, is_gated: bool = False) -> Linear:
        pack = self.kernels.pack_gate_up if is_gated else self.kernels.pack_linear
        self.linears.append(pack(*projection))
        return self.linears[-1]

    def linear(self, name: str, shape: Shape, own: range, biased: bool = False) -> Linear:
        """The outputs `own` of a layer whose whole `shape` is outputs by inputs."""
        return self.pack(self.read(name, shape, own, biased))

    def fused(
        self,
        *parts: tuple[str, int, range],
        biased: bool = False,
        is_gated: bool = False,
        input_size: int | None = None,
    ) -> Fused:
        """Projections of the hidden state, each given by its name, its full width and this rank's outputs."""
        hidden = input_size or self.spec.hidden_size
        read = fuse([self.read(name, (width, hidden), own, biased) for name, width, own in parts])
        return tuple(self.pack(projection, is_gated and len(read) == 1) for projection in read)

    def experts(self, name: str, read: Callable[[int], Projection]) -> Linear:
        """One projection of all the experts that this rank holds."""
        ids = self.sharding.experts[self.rank].ids
        try:
            self.expert_stacks.append(self.kernels.pack_experts(map(read, ids), len(ids)))
        except ValueError as error:
            raise StartupError(f"{name}: {error}") from None
        return self.expert_stacks[-1]


def project(kernels: Kernels, x: Tensor, parts: Fused, out: Tensor) -> None:
    """out = the outputs of all the parts, side by side."""
    if len(parts) == 1:
        kernels.linear(x, parts[0], out)
        return
    for part, columns in zip(parts, out.split([part.out_features for part in parts], 1), strict=True):
        own = torch.empty(columns.shape, dtype=out.dtype, device=kernels.device)
        kernels.linear(x, part, own)
        columns.copy_(own)
