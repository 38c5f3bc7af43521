"""Getting a step's integers to the kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class IntBuffer:
    """A fixed int32 tensor, refilled for each step. Its address never changes."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._tensor = torch.empty(size, dtype=torch.int32, device=device)

    def fill(self, values: Sequence[int]) -> Tensor:
        return self._tensor[: len(values)].copy_(torch.from_numpy(np.array(values, np.int32)))
