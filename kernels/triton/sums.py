"""Sums whose order the compiler cannot choose.

`tl.sum` adds in the order of a tensor's layout, which moves with the tile, the number of warps and the
pointers' alignment. A sum of two has only one order, so every longer one here is a tree of those.
"""

import triton
import triton.language as tl


@triton.jit
def sum_by_pairs(x: tl.tensor) -> tl.tensor:
    """[rows, a power of two] to [rows]. Neighbours are added first, which suits what was loaded in a row."""
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def sum_by_halves(x: tl.tensor) -> tl.tensor:
    """The same, but a row's two halves are added first, which suits what came from the tensor cores."""
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.reshape(x, (x.shape[0],))
