"""The product of bfloat16 pairs on Intel's tile registers (AMX). Each tile is 16 rows of 64 bytes."""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types

from seriatim.kernels.cpu.features import HAS_AMX
from seriatim.kernels.cpu.simd import I64, LANES, Value, primitive
from seriatim.kernels.cpu.tile import ROW_STRIDE, TILE_COLUMNS

_TILE_ROWS = 16
# Palette 1, then each of eight tiles' bytes in a row, and then each one's rows.
_CONFIG = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[_TILE_ROWS] * 8, *[0] * 8])

binding.initialize_native_asmparser()  # Without it, LLVM aborts the process at inline assembly.


def _emit(builder: Any, text: str, *operands: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(kind, text, ",".join([*"r" * len(operands), "~{memory}"]), operands, side_effect=True)


@primitive(types.void, types.boolean)
def hold_tiles(builder: Any, kinds: Any, is_wanted: Value) -> None:
    """Set this thread's tile registers up, or release them."""
    if HAS_AMX:
        config = cgutils.alloca_once_value(builder, cgutils.make_bytearray(_CONFIG))
        with builder.if_else(is_wanted) as (wanted, unwanted):
            with wanted:
                _emit(builder, "ldtilecfg ($0)", config)
            with unwanted:
                _emit(builder, "tilerelease")


@primitive(types.void, None, types.int64, None, types.int64, types.int64, None, types.boolean)
def multiply(builder: Any, kinds: Any, *values: Value) -> None:
    """`tile.multiply` for a depth of whole sixteens of pairs. It also computes the rows up to a sixteenth."""
    a, rows, b, panel_stride, depth, c, accumulate = values
    if not HAS_AMX:
        return

    def move(text: str, base: Value, offset: Value, words_a_row: int) -> None:
        _emit(builder, text, builder.gep(base, [offset]), I64(4 * words_a_row))

    with cgutils.for_range_slice(builder, I64(0), rows, I64(_TILE_ROWS)) as (row, _):
        sums = [builder.add(builder.mul(row, I64(TILE_COLUMNS)), I64(panel * LANES)) for panel in range(2)]
        for panel in range(2):
            _emit(builder, f"tilezero %tmm{panel}")
            with builder.if_then(accumulate):
                move(f"tileloadd ($0,$1,1), %tmm{panel}", c, sums[panel], TILE_COLUMNS)
        with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES)) as (pair, _):
            move(
                "tileloadd ($0,$1,1), %tmm2",
                a,
                builder.add(builder.mul(row, I64(ROW_STRIDE)), pair),
                ROW_STRIDE,
            )
            for panel in range(2):
                first = builder.add(builder.mul(panel_stride, I64(panel)), builder.mul(pair, I64(LANES)))
                move(f"tileloadd ($0,$1,1), %tmm{3 + panel}", b, first, LANES)
                _emit(builder, f"tdpbf16ps %tmm{3 + panel}, %tmm2, %tmm{panel}")
        for panel in range(2):
            move(f"tilestored %tmm{panel}, ($0,$1,1)", c, sums[panel], TILE_COLUMNS)
