"""Elementwise operations and the RMS norm, on strided views of [rows, groups, width].

`layout` has that shape, and then the strides of the output and of each operand.
"""

from seriatim.kernels.cpu.functions import exp, sigmoid
from seriatim.kernels.cpu.jit import Array, int64, kernel, prange, routine
from seriatim.kernels.cpu.rowwise import normalize
from seriatim.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    at,
    load_first,
    load_strided,
    splat,
    store_first,
    where_less,
)
from seriatim.kernels.elementwise import Kind

_SCALE, _ADD, _MULTIPLY, _SIGMOID, _GLU, _SOFTCAP = map(int, Kind)


@routine
def _applied(kind: int, numbers: Array, a: Vector, b: Vector) -> Vector:
    gain = splat(numbers[0])
    limit = splat(numbers[1])
    one = splat(1.0)
    if kind == _SCALE:
        return a * gain
    if kind == _ADD:
        return a + b * gain
    if kind == _MULTIPLY:
        return a * b
    if kind == _SIGMOID:
        return sigmoid(a) * b
    if kind == _SOFTCAP:
        return (one - splat(2.0) / (exp((a + a) / limit) + one)) * limit
    floor = splat(-numbers[1])
    g = where_less(limit, a, limit, a)
    u = where_less(limit, b, limit, where_less(b, floor, floor, b))
    inner = g + splat(numbers[3]) * g * g * g if numbers[3] else g
    return g / (one + exp(splat(-numbers[0]) * inner)) * (u + splat(numbers[2]))


@routine
def _lanes(x: Pointer, column: int, stride: int, count: int) -> Vector:
    return (
        load_first(x, column, count, 0.0) if stride == 1 else load_strided(x, column * stride, stride, count)
    )


@routine
def _start(values: Array, strides: Array, row: int, group: int) -> Pointer:
    return at(values, row * strides[0] + group * strides[1])


@routine
def _apply_to_row(kind: int, numbers: Array, layout: Array, a: Array, b: Array, out: Array, row: int) -> None:
    width = layout[0, 2]
    for group in range(layout[0, 1]):
        target = _start(out, layout[1], row, group)
        first = _start(a, layout[2], row, group)
        second = _start(b, layout[3], row, group)
        for column in range(0, width, LANES):
            left = width - column
            x = _lanes(first, column, layout[2, 2], left)
            y = _lanes(second, column, layout[3, 2], left)
            store_first(target, column, left, _applied(kind, numbers, x, y))


@kernel
def elementwise(kind: int, numbers: Array, layout: Array, a: Array, b: Array, out: Array) -> None:
    for row in prange(layout[0, 0]):
        _apply_to_row(kind, numbers, layout, a, b, out, int64(row))


@kernel
def rms_norm(layout: Array, x: Array, weight: Array, eps: float, out: Array) -> None:
    for row in range(layout[0, 0]):
        for group in range(layout[0, 1]):
            target = _start(out, layout[1], row, group)
            normalize(_start(x, layout[2], row, group), at(weight, 0), len(weight), eps, target)
