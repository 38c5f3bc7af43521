"""The interface's calls for elementwise operations, recurrent layers and adapters, as launches."""

from typing import Any

import torch
from torch import Tensor

from seriatim.kernels.elementwise import Elementwise, in_groups
from seriatim.kernels.interface import AttentionMetadata, Routing, row_stride
from seriatim.kernels.lora import RANK_TILE, Groups, Lora, check_lora
from seriatim.kernels.recurrent import DeltaWeights, RecurrentState
from seriatim.kernels.triton import elementwise, lora, recurrent, router
from seriatim.kernels.triton.expert_calls import PAIR_TILE
from seriatim.kernels.triton.launcher import ROW_TILE_ELEMENTS, Launcher, cdiv
from seriatim.kernels.triton.tiles import power_of_two

_CHANNEL_TILE = 128
_VALUE_TILE = 16


class LayerCalls(Launcher):
    """None of these has a tile that follows the batch."""

    def elementwise(self, operation: Elementwise, a: Tensor, b: Tensor | None, out: Tensor) -> None:
        target, first, second = in_groups(out, a, a if b is None else b)
        self._launch_on_groups(
            elementwise.elementwise,
            target,
            min(ROW_TILE_ELEMENTS, power_of_two(out.shape[-1])),
            (first, None if b is None else second, target, *operation.numbers),
            (*first.stride(), *second.stride()),
            KIND=operation.kind.name,
        )

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        target, source = in_groups(out, x)
        columns = power_of_two(out.shape[-1])
        self._launch_on_groups(
            elementwise.rms_norm, target, columns, (source, weight, target, eps), source.stride()[:2]
        )

    def _launch_on_groups(
        self,
        kernel: Any,
        out: Tensor,
        columns: int,
        leading: tuple[Any, ...],
        strides: tuple[int, ...],
        **options: Any,
    ) -> None:
        tokens, groups, width = out.shape
        rows = max(1, ROW_TILE_ELEMENTS // columns)
        self.launch(
            kernel,
            (cdiv(tokens * groups, rows), cdiv(width, columns)),
            *(*leading, tokens * groups, groups, width, *out.stride()[:2], *strides),
            **options,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=min(16, rows * columns // 512),
        )

    def gated_delta(
        self,
        x: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        batch: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        taps, channels = weights.conv.shape
        _, heads, key_size, value_size = state.matrices.shape
        sequences = len(batch.query_starts) - 1
        places = (batch.query_starts, batch.state_slots)
        mixed = self._scratch(torch.float32, *x.shape)
        self.launch(
            recurrent.convolve,
            (sequences, cdiv(channels, _CHANNEL_TILE)),
            *(x, weights.conv, *places, state.inputs, mixed, channels, row_stride(x)),
            TAPS=taps,
            TILE=_CHANNEL_TILE,
            num_warps=1,
        )
        self.launch(
            recurrent.delta_rule,
            (sequences, heads, cdiv(value_size, _VALUE_TILE)),
            *(mixed, gates, weights.log_rates, weights.step_bias, *places, state.matrices, out),
            *(key_size**-0.5, row_stride(gates), row_stride(out)),
            KEY_HEADS=state.num_key_heads,
            HEADS=heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            KEYS=power_of_two(key_size),
            VALUES=_VALUE_TILE,
            num_warps=4,
        )

    def add_lora(self, x: Tensor, adapters: Lora, groups: Groups, out: Tensor, /) -> None:
        check_lora(x, adapters, groups, out)
        rows = len(out)
        units, ranks = adapters.scales.shape
        tile_rows: int = lora.ROWS.value
        blocks = min(rows, (rows + units * (tile_rows - 1)) // tile_rows)  # Each unit may end on a short one.
        splits = cdiv(x.shape[1], lora.SPLIT.value)
        partials = self._scratch(torch.float32, splits, rows, ranks)
        shape = {"PARTS": len(adapters.widths), "MAX_RANK": adapters.max_rank, "UNITS": power_of_two(units)}
        self.launch(
            lora.lora_shrink,
            (blocks, ranks // RANK_TILE, splits),
            *(x, adapters.a, adapters.ranks, *groups, partials, rows, units, x.shape[1], row_stride(x)),
            REUSE=rows // len(x),
            **shape,
            num_warps=2,
            num_stages=4,
        )
        self.launch(
            lora.lora_expand,
            (blocks, len(adapters.tiles)),
            *(partials, adapters.b, adapters.scales, adapters.ranks, adapters.tiles, *groups, out),
            *(rows, units, splits, row_stride(out)),
            **shape,
            num_warps=2,
        )

    def group_by_adapter(self, slots: Tensor, routing: Routing, out: Groups) -> None:
        count = len(out.pairs)
        units = self._scratch(torch.int32, count)
        self.launch(
            lora.adapter_units,
            (cdiv(count, PAIR_TILE),),
            *(slots, routing.ids, units, count, routing.first_expert, len(routing.starts) - 1),
            K=routing.ids.shape[1],
            TILE=PAIR_TILE,
            num_warps=8,
        )
        arguments = (units, out.pairs, out.starts, count, 0)
        self.launch(router.group_pairs, (len(out.starts) - 1,), *arguments, TILE=PAIR_TILE, num_warps=8)
