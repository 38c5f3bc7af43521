"""Memory for weights, in huge pages where Linux grants them. Decoding reads every weight for each token."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_SLAB_BYTES = 128 << 20
_LINE_BYTES = 64


class Arena:
    """An allocator of weight tensors.

    Tensors lie end to end, since many are smaller than a huge page. A slab is freed with its last one.
    """

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > _SLAB_BYTES // 4:
            return _mapped(size).view(dtype).view(shape)
        if size > len(self._rest):
            self._rest = _mapped(_SLAB_BYTES)
        own = self._rest[:size]
        self._rest = self._rest[size + -size % _LINE_BYTES :]
        return own.view(dtype).view(shape)


def _mapped(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # The system has no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
