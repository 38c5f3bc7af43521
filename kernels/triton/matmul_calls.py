"""The interface's calls for weights and their matmuls, as launches.

A `tile` argument overrides the choice for that batch, which is how tiles are checked and timed.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, replace

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from seriatim.kernels.interface import Routing, SwiGLU, check_experts, check_linear, row_stride
from seriatim.kernels.matrices import (
    BYTE_MASK,
    ZERO_POINT_MASK,
    Encoding,
    Linear,
    Matrix,
    Quantized,
    in_chunks,
    stored_alike,
)
from seriatim.kernels.triton import eight_bit, four_bit, grouped, linear
from seriatim.kernels.triton.launcher import Launcher, cdiv
from seriatim.kernels.triton.tile_set import Matmul
from seriatim.kernels.triton.tiles import Chip, LinearTile, most_stages, power_of_two

_K_TILE: int = linear.K_TILE.value
_PACKED_TILE: int = four_bit.PACKED_TILE.value
_TMA_BYTES = 16
_SCALED_BY_BYTES = (Encoding.MXFP4, Encoding.NVFP4)  # Four of their scales share a word.


def _format(weight: Linear) -> str:
    words = [f"{weight.encoding.value}/{weight.group_size}" if weight.encoding else "float"]
    words += ["paired"] if weight.widens_in_pairs else []
    words += [name for name in ("order", "row_scales", "bias") if getattr(weight, name) is not None]
    return " ".join(words)


def kernel_of(weight: Linear, is_routed: bool = False) -> str:
    """Its key in `TILES`."""
    if weight.encoding:
        return "four-bit" if weight.encoding.bits == 4 else "eight-bit"
    return "experts" if is_routed else "linear"


def _widens_in_pairs(encoding: Encoding, scales: Tensor, dtype: torch.dtype) -> bool:
    """Whether every scale is exact in `dtype`. A 16-bit multiply then rounds as the float32 form does."""
    if encoding in _SCALED_BY_BYTES or dtype == torch.float32:
        return dtype == torch.bfloat16
    zero_point = ZERO_POINT_MASK if encoding.bits == 4 else BYTE_MASK * (encoding is Encoding.ASYMMETRIC_INT8)
    values = (scales & ~zero_point).view(torch.float32)
    return scales.is_meta or torch.equal(values.to(dtype).float(), values)


def _suits_tma(matrix: Tensor) -> bool:
    return matrix.data_ptr() % _TMA_BYTES == 0 == row_stride(matrix) * matrix.element_size() % _TMA_BYTES


def _alternate(halves: Tensor, dim: int) -> Tensor:
    """gate | up along a dimension, to gate and up in turn."""
    return torch.unflatten(halves, dim, (2, -1)).transpose(dim, dim + 1).contiguous().flatten(dim, dim + 1)


class MatmulCalls(Launcher):
    """Linear layers, gated MLPs and experts, in every weight format."""

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(device, dtype, chip)
        # Every matmul met while only compiling, with the weights of each layer that has it, by their ids.
        self.matmuls: dict[Matmul, dict[int, Linear]] = {}

    def pack_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return self._with_widening(self._pack_expert(weight, bias))

    def pack_experts(self, experts: Iterable[tuple[Matrix, Tensor | None]], count: int) -> Linear:
        return self._with_widening(super().pack_experts(stored_alike(experts), count))

    def pack_gate_up(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """Each gate goes beside its up, so that one thread has both sums."""
        packed = self.pack_linear(weight, bias)
        return replace(
            packed,
            packed=_alternate(packed.packed, 0 if packed.scales is None else 1),
            bias=None if packed.bias is None else _alternate(packed.bias, 0),
            scales=None if packed.scales is None else _alternate(packed.scales, 1),
            row_scales=None if packed.row_scales is None else _alternate(packed.row_scales, 0),
        )

    def _pack_expert(self, weight: Matrix, bias: Tensor | None) -> Linear:
        columns, depth = weight.shape
        bias = None if bias is None else bias.to(self.device, torch.float32)
        if isinstance(weight, Quantized):
            if weight.encoding.bits == 8:
                weight = eight_bit.with_row_scales(weight)
            codes, scales = (four_bit if weight.encoding.bits == 4 else eight_bit).pack(weight, self.device)
            order, row_scales = (
                None if each is None else each.to(self.device).contiguous()
                for each in (weight.order, weight.row_scales)
            )
            return Linear(
                codes, bias, columns, depth, scales, weight.group_size, order, weight.encoding, row_scales
            )
        packed = self._scratch(weight.dtype, columns, depth)
        for first, rows in in_chunks(weight):
            packed[first : first + len(rows)].copy_(rows)
        return Linear(packed, bias, columns, depth)

    def _with_widening(self, weight: Linear) -> Linear:
        if weight.encoding is None or weight.scales is None:
            return weight
        in_pairs = _widens_in_pairs(weight.encoding, weight.scales, self.activation_dtype)
        return replace(weight, widens_in_pairs=in_pairs)

    def linear(self, x: Tensor, weight: Linear, out: Tensor, tile: LinearTile | None = None) -> None:
        self._dense(x, weight, False, out, tile)

    def gated_linear(self, x: Tensor, weight: Linear, out: Tensor, tile: LinearTile | None = None) -> None:
        self._dense(x, weight, True, out, tile)

    def expert_linear(
        self,
        x: Tensor,
        weight: Linear,
        routing: Routing,
        gate: SwiGLU | None,
        out: Tensor,
        tile: LinearTile | None = None,
    ) -> None:
        check_experts(x, weight, routing, gate, out)
        gate_name = "clamped" if gate else ""
        tile = tile or self._choose(x, weight, routing, gate_name, out)
        self._grouped(x, weight, routing, gate_name, gate or SwiGLU(), out, tile)

    def _choose(
        self, x: Tensor, weight: Linear, routing: Routing | None, gate: str, out: Tensor
    ) -> LinearTile:
        kernel = kernel_of(weight, routing is not None)
        tokens = max(16, power_of_two(len(x))) if routing is None else power_of_two(len(routing.ids))
        shape = (tokens, weight.out_features, weight.in_features)
        is_aligned = kernel == "linear" and _suits_tma(x) and _suits_tma(weight.packed)
        experts = (routing.num_experts, len(weight.packed), routing.ids.shape[1]) if routing else ()
        matmul = Matmul(
            kernel, _format(weight), *shape, gate, out.dtype == torch.float32, is_aligned, *experts
        )
        if self.only_compiles:
            self.matmuls.setdefault(matmul, {})[id(weight)] = weight
        return self.tiles.choose(matmul)

    def _dense(self, x: Tensor, weight: Linear, gated: bool, out: Tensor, tile: LinearTile | None) -> None:
        check_linear(x, weight, out, gated)
        gate_name = "silu" if gated else ""
        tile = tile or self._choose(x, weight, None, gate_name, out)
        if weight.scales is not None:
            if weight.order is not None:  # Once here is cheaper than in every tile of columns.
                x = torch.index_select(x, 1, weight.order)
            self._grouped(x, replace(weight, order=None), None, gate_name, SwiGLU(), out, tile)
            return
        sizes = (len(x), weight.out_features, weight.in_features)
        num_tiles = cdiv(len(x), tile.rows) * cdiv(weight.out_features, tile.columns)
        options = {"GATED": gated, "ROWS": tile.rows, "COLUMNS": tile.columns}
        options["num_warps"] = tile.warps
        if tile.persistent:
            self.launch(
                linear.persistent_linear,
                (min(num_tiles, self.chip.multiprocessors),),
                TensorDescriptor.from_tensor(x, [tile.rows, _K_TILE]),
                TensorDescriptor.from_tensor(weight.packed, [tile.columns, _K_TILE]),
                *(weight.bias, out, *sizes, row_stride(out)),
                num_stages=most_stages("linear", tile, self.chip, out.dtype == torch.float32),
                **options,
            )
        else:
            self.launch(
                linear.linear,
                (num_tiles,),
                *(x, weight.packed, weight.bias, out, *sizes, row_stride(x), row_stride(out)),
                UNROLL=tile.unroll,
                RAGGED=weight.in_features % (tile.unroll * _K_TILE) != 0,
                num_stages=tile.stages,
                maxnreg=tile.registers,
                **options,
            )

    def _grouped(
        self,
        x: Tensor,
        weight: Linear,
        routing: Routing | None,
        gate_name: str,
        gate: SwiGLU,
        out: Tensor,
        tile: LinearTile,
    ) -> None:
        rows = len(out)
        held = len(weight.packed) if routing else 1
        # Each expert may end on a short block.
        blocks = min(rows, (rows + held * (tile.rows - 1)) // tile.rows)
        group = weight.group_size * (4 if weight.encoding in _SCALED_BY_BYTES else 1)
        turn = tile.unroll * _K_TILE if weight.scales is None else _PACKED_TILE
        self.launch(
            grouped.grouped_linear,
            (blocks * cdiv(weight.out_features, tile.columns),),
            *(x, weight.packed, weight.scales, weight.row_scales, weight.order, weight.bias),
            *((routing.starts, routing.pairs) if routing else (None, None)),
            *(out, *map(float, astuple(gate)), rows, held, weight.out_features, weight.in_features),
            *(0 if weight.scales is None else weight.scales.shape[-2], row_stride(x), row_stride(out)),
            REUSE=len(out) // len(x),
            GATE=gate_name,
            ENCODING=weight.encoding.value if weight.encoding else "",
            BITS=weight.encoding.bits if weight.encoding else 0,
            PART=weight.packed.shape[-1] if weight.encoding else 0,
            PAIRED=weight.widens_in_pairs,
            GROUP=group,
            SPAN=math.gcd(group, _PACKED_TILE),
            EXPERTS=power_of_two(held),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            UNROLL=tile.unroll,
            RAGGED=weight.in_features % turn != 0,
            SYNCHRONOUS=self.chip.capability == 90,
            # Shared memory holds only one such program, and left alone ptxas would spill to fit two.
            maxnreg=255 if kernel_of(weight) == "eight-bit" and tile.rows > 64 else None,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
