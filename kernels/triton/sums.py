"""A sum whose order the compiler cannot choose.

`tl.sum` adds in the order of a tensor's layout, which moves with the tile, the number of warps and the
pointers' alignment. A sum of two has only one order, so every longer one here is a tree of those.
"""

import triton
import triton.language as tl


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    """[rows, a power of two] to [rows], by adding each row's two halves until one column is left."""
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.reshape(x, (x.shape[0],))
