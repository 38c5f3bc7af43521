"""One of the model's matmuls on random inputs, to be run with one tile after another."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from seriatim.kernels.interface import Kernels, Routing, SwiGLU
from seriatim.kernels.matrices import Linear
from seriatim.kernels.triton.backend import TritonKernels
from seriatim.kernels.triton.tile_set import Matmul
from seriatim.kernels.triton.tiles import LinearTile


def noise(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or kernels.activation_dtype, device=kernels.device).normal_()


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def if_it_builds(result: Callable[[], Tensor]) -> Tensor | None:
    """A fault that spoils the GPU is not lost, since the next call raises it again."""
    try:
        return result()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logging.getLogger("seriatim.tuning").warning("A tile does not build: %.300r", error)
        return None


class MatmulTrial:
    """The inputs and the output of a `Matmul`. `weights` are those of the layers that have it."""

    def __init__(self, kernels: TritonKernels, matmul: Matmul, weights: Sequence[Linear]) -> None:
        self._kernels = kernels
        self._matmul = matmul
        self.weights = weights
        pairs = matmul.tokens * matmul.per_token
        self._x = noise(kernels, matmul.tokens if matmul.gate else pairs, matmul.depth)
        self._out = torch.zeros(
            (pairs, matmul.columns // 2 if matmul.gate else matmul.columns),
            dtype=torch.float32 if matmul.float32_out else kernels.activation_dtype,
            device=kernels.device,
        )
        self._routing = self._route() if matmul.num_experts else None

    def _route(self) -> Routing:
        matmul = self._matmul
        kernels = self._kernels
        picks = (matmul.tokens, matmul.per_token)
        ids, pairs, starts = (
            torch.zeros(shape, dtype=torch.int32, device=kernels.device)
            for shape in [picks, (matmul.tokens * matmul.per_token,), (matmul.held_experts + 1,)]
        )
        routing = Routing(
            matmul.num_experts, 0, ids, noise(kernels, *picks, dtype=torch.float32), pairs, starts
        )
        logits = noise(kernels, matmul.tokens, matmul.num_experts, dtype=torch.float32)
        logits[0, 0].fill_(100)  # Or a few tokens might pick no expert that is held.
        kernels.route(logits, True, routing)
        return routing

    def launch(self, tile: LinearTile, weight: Linear) -> None:
        gated = bool(self._matmul.gate)
        if self._routing:
            self._kernels.expert_linear(
                self._x, weight, self._routing, SwiGLU() if gated else None, self._out, tile
            )
        elif gated:
            self._kernels.gated_linear(self._x, weight, self._out, tile)
        else:
            self._kernels.linear(self._x, weight, self._out, tile)

    def result(self, tile: LinearTile) -> Tensor:
        self._out.zero_()
        self.launch(tile, self.weights[0])
        return self._out.clone()
