"""exp, log and reductions, built from IEEE operations alone so that no C library can move a bit."""

import math

import numpy as np

from seriatim.kernels.cpu.jit import routine
from seriatim.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    fma,
    lane_max,
    load,
    load_first,
    low_bits_to_exponent,
    splat,
    where_less,
)

_LN2 = 0.6931471805599453
_LN2_HIGH = 0.693359375  # Few enough bits that its product with an exponent is exact.
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float32's lowest bits.


@routine
def exp(x: Vector) -> Vector:
    """Within about one ulp. Exactly 1 at 0, 0 below -87, and infinite from 88.4."""
    clamped = where_less(splat(89.0), x, splat(89.0), x)
    rounded = fma(clamped, splat(1 / _LN2), splat(_ROUNDER))
    n = rounded - splat(_ROUNDER)
    r = fma(n, splat(_LN2_HIGH - _LN2), fma(n, splat(-_LN2_HIGH), clamped))
    series = fma(splat(1 / 5040), r, splat(1 / 720))
    series = fma(fma(fma(series, r, splat(1 / 120)), r, splat(1 / 24)), r, splat(1 / 6))
    series = fma(fma(fma(series, r, splat(1 / 2)), r, splat(1.0)), r, splat(1.0))
    return where_less(x, splat(-87.0), splat(0.0), series * low_bits_to_exponent(rounded))


@routine
def sigmoid(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@routine
def log(x: float) -> float:
    """For a positive float64, by the series of 2 atanh((m - 1) / (m + 1))."""
    mantissa, exponent = math.frexp(x)
    if mantissa < 0.7071067811865476:
        mantissa = 2 * mantissa
        exponent = exponent - 1
    s = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for odd in range(19, 0, -2):
        series = series * s * s + 1 / odd
    return 2 * s * series + exponent * _LN2


@routine
def largest(values: Pointer, count: int) -> np.float32:
    """The maximum, ignoring NaN; -inf if there is none."""
    best = splat(-np.inf)
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        x = load(values, i)
        best = where_less(best, x, x, best)
    x = load_first(values, whole, count - whole, -np.inf)
    return np.float32(lane_max(where_less(best, x, x, best)))
