"""Gated DeltaNet.

A program keeps its part of one sequence's state in registers, and takes the tokens in order.
"""

import triton
import triton.language as tl

from seriatim.kernels.recurrent import L2_NORM_EPS
from seriatim.kernels.triton.dependent_launch import wait_for_inputs
from seriatim.kernels.triton.sums import sum_by_pairs

_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def convolve(
    x: tl.tensor,
    conv: tl.tensor,
    query_starts: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,
    mixed: tl.tensor,
    channels: int,
    x_stride: int,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is sequences, and tiles of channels."""
    wait_for_inputs(PDL)
    start = tl.load(query_starts + tl.program_id(0)).to(tl.int64)
    end = tl.load(query_starts + tl.program_id(0) + 1).to(tl.int64)
    if start >= end:
        return
    own = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = own < channels
    first = tl.load(slots + 3 * start).to(tl.int64)
    has_state = own < tl.where(first >= 0, channels, 0)
    window: tl.tensor = ()
    weights: tl.tensor = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(conv + tap * channels + own, live, 0.0),)
        if tap < TAPS - 1:
            window += (tl.load(states + (first * (TAPS - 1) + tap) * channels + own, has_state, 0.0),)
    tl.debug_barrier()  # The state may go back to the slot that it came from.
    for t in range(start, end):
        newest = tl.load(x + t * x_stride + own, live, 0.0).to(tl.float32)
        total = newest * weights[TAPS - 1]
        moved: tl.tensor = ()
        for tap in tl.static_range(TAPS - 1):
            total += window[tap] * weights[tap]
            if tap > 0:
                moved += (window[tap],)
        moved += (newest,)
        window = moved
        tl.store(mixed + t * channels + own, total / (1.0 + tl.exp(-total)), live)
        for target in tl.static_range(1, 3):
            slot = tl.load(slots + 3 * t + target).to(tl.int64)
            if slot >= 0:
                for tap in tl.static_range(TAPS - 1):
                    tl.store(states + (slot * (TAPS - 1) + tap) * channels + own, window[tap], live)


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(sum_by_pairs(x * x) + _EPS)[:, None]


@triton.jit
def delta_rule(
    mixed: tl.tensor,
    gates: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    query_starts: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    scale: float,
    gate_stride: int,
    out_stride: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is sequences, value heads, and tiles of VALUES. The state is held as [VALUES, KEYS]."""
    wait_for_inputs(PDL)
    start = tl.load(query_starts + tl.program_id(0)).to(tl.int64)
    end = tl.load(query_starts + tl.program_id(0) + 1).to(tl.int64)
    if start >= end:
        return
    head = tl.program_id(1)
    keys = tl.arange(0, KEYS)[None, :]
    values = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    live = (values < VALUE_SIZE)[:, None] & (keys < KEY_SIZE)
    SLOT: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    KEYED: tl.constexpr = KEY_HEADS * KEY_SIZE
    own = states + (head * KEY_SIZE + keys) * VALUE_SIZE + values[:, None]
    first = tl.load(slots + 3 * start).to(tl.int64)
    matrix = tl.load(own + first * SLOT, live & (keys < tl.where(first >= 0, KEY_SIZE, 0)), 0.0)
    rate = tl.exp(tl.load(log_rates + head))
    bias = tl.load(step_bias + head)
    tl.debug_barrier()  # The state may go back to the slot that it came from.
    for t in range(start, end):
        row = mixed + t * (2 * KEYED + HEADS * VALUE_SIZE)
        key_head = row + head // (HEADS // KEY_HEADS) * KEY_SIZE + keys
        q = _unit_length(tl.load(key_head, keys < KEY_SIZE, 0.0)) * scale
        k = _unit_length(tl.load(key_head + KEYED, keys < KEY_SIZE, 0.0))
        v = tl.load(row + 2 * KEYED + head * VALUE_SIZE + values, values < VALUE_SIZE, 0.0)
        beta = 1.0 / (1.0 + tl.exp(-tl.load(gates + t * gate_stride + head).to(tl.float32)))
        a = tl.load(gates + t * gate_stride + HEADS + head).to(tl.float32) + bias
        matrix *= tl.exp(-rate * tl.where(a < 20.0, tl.log(1.0 + tl.exp(a)), a))
        matrix += ((v - sum_by_pairs(matrix * k)) * beta)[:, None] * k
        tl.store(
            out + t * out_stride + head * VALUE_SIZE + values, sum_by_pairs(matrix * q), values < VALUE_SIZE
        )
        for target in tl.static_range(1, 3):
            slot = tl.load(slots + 3 * t + target).to(tl.int64)
            if slot >= 0:
                tl.store(own + slot * SLOT, matrix, live)
