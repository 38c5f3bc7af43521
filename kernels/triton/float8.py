"""E4M3 values of a KV cache, by their bits, since Ampere has no such type."""

import triton
import triton.language as tl


@triton.jit
def from_cache(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A code's bits, at their places in a float16, are 2^-8 of its value."""
    if stored.dtype == tl.int8:
        halves = (stored.to(tl.int16) << 7 & -0x4080).to(tl.int16).to(tl.float16, bitcast=True)
        # The compiler orders a product's K by the width of the load that it traces an operand to, and decode
        # would then differ from prefill. It traces through no reduction, even of one element.
        values = (tl.max(tl.expand_dims(halves.to(tl.float32), -1), -1) * 256.0).to(dtype)
    else:
        values = stored
    return values


@triton.jit
def to_cache(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32, to the nearest. A sum with 2^14 has a subnormal's code in its lowest bits."""
    if dtype == tl.int8:
        size = tl.where(tl.abs(x) < 448.0, tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        code = tl.where(size < 0.015625, subnormal, normal)
        stored = (code | x.to(tl.int32, bitcast=True) >> 24 & -128).to(tl.int8)
    else:
        stored = x
    return stored
