"""The interface's calls for weights and their matmuls, on a CPU."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.cpu import (
    compressed,
    four_bit,
    linear,
    panels,
    quantized,
)
from seriatim.kernels.cpu.arena import Arena
from seriatim.kernels.cpu.jit import Array
from seriatim.kernels.cpu.launcher import NO_INDICES, NO_VECTOR, Launcher, array_of, arrays_of, stored_array
from seriatim.kernels.interface import Routing, SwiGLU, check_experts, check_linear
from seriatim.kernels.matrices import AlternatedRows, Linear, Matrix, Quantized, stored_alike


class MatmulCalls(Launcher):
    """Embeddings, linear layers, gated MLPs and experts, in every weight format."""

    def __init__(self, threads: int = 1, matrix_instructions: str | None = None) -> None:
        """With `matrix_instructions`, a bfloat16 weight's inputs are rounded to bfloat16 too."""
        super().__init__(threads)
        self._matrix_instructions = matrix_instructions
        self._is_paired = matrix_instructions is not None
        self._expert_escapes: list[Tensor] = []
        self._arena = Arena()

    def pack_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return self._pack(weight, bias, self._arena.empty)

    def pack_gate_up(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """With gates and ups alternating, so that one tile has both and the activation needs no kernel."""
        order = torch.arange(weight.shape[0]).view(2, -1).T.flatten()
        bias = None if bias is None else bias[order]
        if not isinstance(weight, Quantized):
            return self.pack_linear(AlternatedRows(weight), bias)
        if weight.encoding in quantized.NUMBERS:
            return quantized.pack(weight, bias, self._arena.empty, order)
        return self.pack_linear(weight[order], bias)

    def pack_experts(self, experts: Iterable[tuple[Matrix, Tensor | None]], count: int) -> Linear:
        self._expert_escapes = []
        stack = super().pack_experts(stored_alike(experts), count)
        return replace(stack, escapes=torch.cat(self._expert_escapes)) if self._expert_escapes else stack

    def _pack_expert(self, weight: Matrix, bias: Tensor | None) -> Linear:
        packed = self._pack(weight, bias, torch.empty, sum(map(len, self._expert_escapes)))
        if packed.escapes is not None:
            self._expert_escapes.append(packed.escapes)
        return replace(packed, escapes=None)

    def _pack(
        self, weight: Matrix, bias: Tensor | None, empty: Callable[..., Tensor], first_escape: int = 0
    ) -> Linear:
        padded_bias = None if bias is None else panels.pad_to_tiles(bias.float())
        columns, depth = weight.shape
        if isinstance(weight, Quantized):
            if weight.encoding in quantized.NUMBERS:
                return quantized.pack(weight, bias, empty)
            codes, scales = four_bit.pack(weight)
            return Linear(
                codes, padded_bias, columns, depth, scales, weight.group_size, weight.order, weight.encoding
            )
        if weight.dtype != torch.bfloat16:
            return Linear(panels.pack(weight, empty), padded_bias, columns, depth)
        codes, headers, escapes = compressed.pack(weight, self._is_paired, empty, first_escape)
        return Linear(codes, padded_bias, columns, depth, headers=headers, escapes=escapes)

    def _empty_weights(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self._arena.empty(*shape, dtype=dtype)

    def embed(self, tokens: Tensor, table: Linear, first_id: int, out: Tensor) -> None:
        ids = (first_id, table.out_features)
        if table.headers is None or table.escapes is None:
            self._run(panels.embed, array_of(tokens), stored_array(table.packed), *ids, array_of(out))
        else:
            units = arrays_of(table.packed, table.headers, table.escapes)
            order = compressed.places(self._is_paired)
            self._run(compressed.embed, array_of(tokens), *units, order, *ids, array_of(out))

    def linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        self._as_one_expert(x, weight, None, out)

    def gated_linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        self._as_one_expert(x, weight, SwiGLU(), out)

    def _as_one_expert(self, x: Tensor, weight: Linear, gate: SwiGLU | None, out: Tensor) -> None:
        inputs = array_of(x)
        outputs = array_of(out)
        check_linear(x, weight, out, gated=gate is not None)
        starts = np.array([0, len(inputs)], np.int32)
        self._grouped(inputs, weight, starts, np.arange(len(inputs), dtype=np.int32), 1, gate, outputs)

    def _grouped(
        self,
        x: Array,
        weight: Linear,
        starts: Array,
        pairs: Array,
        reuse: int,
        gate: SwiGLU | None,
        out: Array,
    ) -> None:
        scales = None if weight.scales is None else array_of(weight.scales).ravel()
        encoding = quantized.NUMBERS.get(weight.encoding, -1) if weight.encoding else -1
        self._run(
            linear.linear,
            *(x, starts, pairs, reuse, stored_array(weight.packed).reshape(-1, weight.packed.shape[-1])),
            scales if encoding < 0 else None,
            weight.group_size,
            None if scales is None or encoding < 0 else scales.view(np.uint8),
            NO_VECTOR if weight.row_scales is None else array_of(weight.row_scales).ravel(),
            encoding,
            None if weight.headers is None else array_of(weight.headers).ravel(),
            None if weight.escapes is None else array_of(weight.escapes).ravel(),
            True if self._is_paired and weight.headers is not None else None,
            NO_INDICES if weight.order is None else array_of(weight.order).ravel(),
            NO_VECTOR if weight.bias is None else array_of(weight.bias).ravel(),
            np.array([gate.gain, gate.limit, gate.shift], np.float32) if gate else NO_VECTOR,
            out,
            self._scratch(linear.scratch_floats(weight.in_features)),
        )

    def expert_linear(
        self, x: Tensor, weight: Linear, routing: Routing, gate: SwiGLU | None, out: Tensor
    ) -> None:
        check_experts(x, weight, routing, gate, out)
        starts, pairs = arrays_of(routing.starts, routing.pairs)
        self._grouped(array_of(x), weight, starts, pairs, len(out) // len(x), gate, array_of(out))
