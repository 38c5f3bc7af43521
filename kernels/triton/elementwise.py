"""Elementwise operations and the RMS norm, on strided views of [tokens, groups, width].

A row of a tile is one group of one token.
"""

import triton
import triton.language as tl

from seriatim.kernels.triton.dependent_launch import wait_for_inputs
from seriatim.kernels.triton.rowwise import inverse_rms, own_tile


@triton.jit
def _starts(base: tl.tensor, rows: tl.tensor, groups: int, token_stride: int, group_stride: int) -> tl.tensor:
    return base + rows // groups * token_stride + rows % groups * group_stride


@triton.jit(do_not_specialize=["num_rows"])
def elementwise(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    gain: float,
    limit: float,
    shift: float,
    cubic: float,
    num_rows: int,
    groups: int,
    width: int,
    out_token: int,
    out_group: int,
    a_token: int,
    a_group: int,
    a_column: int,
    b_token: int,
    b_group: int,
    b_column: int,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    rows, columns, live = own_tile(num_rows, width, ROWS, COLUMNS)
    x = tl.load(_starts(a, rows, groups, a_token, a_group) + columns * a_column, live, 0.0).to(tl.float32)
    if b is not None:
        y = tl.load(_starts(b, rows, groups, b_token, b_group) + columns * b_column, live, 0.0).to(tl.float32)
    if KIND == "SCALE":
        result = x * gain
    elif KIND == "SOFTCAP":
        result = (1.0 - 2.0 / (tl.exp((x + x) / limit) + 1.0)) * limit
    elif KIND == "ADD":
        result = x + y * gain
    elif KIND == "MULTIPLY":
        result = x * y
    elif KIND == "SIGMOID":
        result = y / (1.0 + tl.exp(-x))
    else:
        gate = tl.where(x > limit, limit, x)
        up = tl.where(y > limit, limit, tl.where(y < -limit, -limit, y))
        inner = tl.where(cubic == 0, gate, gate + cubic * gate * gate * gate)
        result = gate / (1.0 + tl.exp(-gain * inner)) * (up + shift)
    tl.debug_barrier()  # The output may be an operand.
    tl.store(_starts(out, rows, groups, out_token, out_group) + columns, result, live)


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    num_rows: int,
    groups: int,
    width: int,
    out_token: int,
    out_group: int,
    x_token: int,
    x_group: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """COLUMNS covers the whole width."""
    wait_for_inputs(PDL)
    rows, columns, live = own_tile(num_rows, width, ROWS, COLUMNS)
    values = tl.load(_starts(x, rows, groups, x_token, x_group) + columns, live, 0.0).to(tl.float32)
    normed = (
        values * inverse_rms(values * values, width, eps) * tl.load(weight + columns, columns < width, 0.0)
    )
    tl.debug_barrier()  # The output may be the input.
    tl.store(_starts(out, rows, groups, out_token, out_group) + columns, normed, live)
