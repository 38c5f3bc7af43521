"""Gated DeltaNet: the causal convolution, and the delta rule. Each takes a sequence's tokens in order."""

import numpy as np

from seriatim.kernels.cpu.functions import exp, log, sigmoid
from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.simd import (
    LANES,
    Pointer,
    at,
    fma,
    lane_max,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_first,
)
from seriatim.kernels.recurrent import L2_NORM_EPS, NO_SLOT


def scratch_floats(taps: int, channels: int, key_size: int, value_size: int) -> int:
    width = value_size + -value_size % LANES
    return max(taps * (channels + LANES), (key_size + 2) * width + 2 * (key_size + LANES))


@routine
def _copy(source: Pointer, target: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store_first(target, i, count - i, load_first(source, i, count - i, 0.0))


@routine
def _fill(target: Pointer, source: Pointer, count: int, is_zero: bool) -> None:
    for i in range(0, count, LANES):
        store_first(target, i, count - i, load_first(source, i, 0 if is_zero else count - i, 0.0))


@routine
def _convolve(
    x: Array,
    stride: int,
    conv: Array,
    slots: Array,
    states: Array,
    start: int,
    end: int,
    mixed: Array,
    ring: Pointer,
) -> None:
    """The ring holds the latest inputs, with token t's in row (t - start + taps - 1) % taps."""
    taps, channels = conv.shape
    first = int64(slots[start, 0])
    _fill(ring, at(states, first * (taps - 1) * channels), (taps - 1) * channels, first == NO_SLOT)
    for t in range(start, end):
        oldest = t - start
        _copy(at(x, t * stride), at(ring, (oldest + taps - 1) % taps * channels), channels)
        for c in range(0, channels, LANES):
            left = channels - c
            total = splat(0.0)
            for tap in range(taps):
                inputs = load_first(ring, (oldest + tap) % taps * channels + c, left, 0.0)
                total = fma(inputs, load_first(conv, tap * channels + c, left, 0.0), total)
            store_first(mixed, t * channels + c, left, total * sigmoid(total))
        for target in range(1, 3):
            for tap in range(taps - 1 if slots[t, target] != NO_SLOT else 0):
                kept = at(states, (int64(slots[t, target]) * (taps - 1) + tap) * channels)
                _copy(at(ring, (oldest + 1 + tap) % taps * channels), kept, channels)


@routine
def _unit_length(x: Pointer, size: int, gain: np.float32, out: Pointer) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        values = load_first(x, i, size - i, 0.0)
        squares = fma(values, values, squares)
    scale = splat(gain / np.sqrt(lane_sum(squares) + np.float32(L2_NORM_EPS)))
    for i in range(0, size, LANES):
        store(out, i, load_first(x, i, size - i, 0.0) * scale)


@routine
def _decay(a: np.float32, log_rate: np.float32) -> np.float32:
    softplus = np.float32(log(1.0 + np.float64(lane_max(exp(splat(a)))))) if a < 20 else a
    return np.float32(lane_max(exp(exp(splat(log_rate)) * splat(-softplus))))


@routine
def _delta_head(
    mixed: Array,
    gates: Pointer,
    gate_stride: int,
    log_rate: np.float32,
    step_bias: np.float32,
    slots: Array,
    states: Array,
    head: int,
    start: int,
    end: int,
    out: Array,
    matrix: Pointer,
) -> None:
    _, heads, key_size, value_size = states.shape
    keyed = (mixed.shape[1] - heads * value_size) // 2
    own_key = head // (heads * key_size // keyed) * key_size
    width = value_size + -value_size % LANES
    change = at(matrix, key_size * width)
    result = at(change, width)
    q = at(result, width)
    k = at(q, key_size + LANES)
    first = int64(slots[start, 0])
    for i in range(key_size):
        stored = at(states, ((first * heads + head) * key_size + i) * value_size)
        for d in range(0, width, LANES):
            store(
                matrix, i * width + d, load_first(stored, d, 0 if first == NO_SLOT else value_size - d, 0.0)
            )
    for t in range(start, end):
        row = at(mixed, t * mixed.shape[1])
        _unit_length(at(row, own_key), key_size, np.float32(1) / np.sqrt(np.float32(key_size)), q)
        _unit_length(at(row, keyed + own_key), key_size, np.float32(1), k)
        beta = sigmoid(splat(gates[t * gate_stride + head]))
        decay = splat(_decay(gates[t * gate_stride + heads + head] + step_bias, log_rate))
        for d in range(0, width, LANES):
            store(change, d, splat(0.0))
            store(result, d, splat(0.0))
        for i in range(key_size):
            for d in range(0, width, LANES):
                store(change, d, fma(load(matrix, i * width + d) * decay, splat(k[i]), load(change, d)))
        for d in range(0, width, LANES):
            value = load_first(row, 2 * keyed + head * value_size + d, value_size - d, 0.0)
            store(change, d, (value - load(change, d)) * beta)
        for i in range(key_size):
            for d in range(0, width, LANES):
                updated = fma(splat(k[i]), load(change, d), load(matrix, i * width + d) * decay)
                store(matrix, i * width + d, updated)
                store(result, d, fma(updated, splat(q[i]), load(result, d)))
        _copy(result, at(out, (t * heads + head) * value_size), value_size)
        for target in range(1, 3):
            for i in range(key_size if slots[t, target] != NO_SLOT else 0):
                stored = at(states, ((int64(slots[t, target]) * heads + head) * key_size + i) * value_size)
                _copy(at(matrix, i * width), stored, value_size)


@kernel
def convolve(
    x: Array,
    stride: int,
    conv: Array,
    starts: Array,
    slots: Array,
    states: Array,
    mixed: Array,
    scratch: Array,
) -> None:
    for sequence in range(len(starts) - 1):
        if starts[sequence] < starts[sequence + 1]:
            start = int64(starts[sequence])
            _convolve(
                x, stride, conv, slots, states, start, int64(starts[sequence + 1]), mixed, at(scratch, 0)
            )


@routine
def _run_share(
    mixed: Array,
    gates: Array,
    gate_stride: int,
    log_rates: Array,
    step_bias: Array,
    starts: Array,
    slots: Array,
    states: Array,
    out: Array,
    scratch: Array,
    share: int,
) -> None:
    heads = len(log_rates)
    own = at(scratch, share * scratch.shape[1])
    for item in range(share, (len(starts) - 1) * heads, len(scratch)):
        head = item % heads
        start = int64(starts[item // heads])
        end = int64(starts[item // heads + 1])
        if start < end:
            rate = log_rates[head]
            bias = step_bias[head]
            _delta_head(
                mixed, at(gates, 0), gate_stride, rate, bias, slots, states, head, start, end, out, own
            )


@kernel
def delta_rule(
    mixed: Array,
    gates: Array,
    gate_stride: int,
    log_rates: Array,
    step_bias: Array,
    starts: Array,
    slots: Array,
    states: Array,
    out: Array,
    scratch: Array,
) -> None:
    for thread in prange(len(scratch)):
        _run_share(
            mixed,
            gates,
            gate_stride,
            log_rates,
            step_bias,
            starts,
            slots,
            states,
            out,
            scratch,
            int64(thread),
        )
