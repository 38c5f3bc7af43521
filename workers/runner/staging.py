"""Getting a step's integers to the kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seriatim.workers.devices.base import Array, Device


class IntBuffer:
    """A fixed int32 tensor, refilled for each step. Its address never changes, so a graph can read it."""

    def __init__(self, size: int, device: Device) -> None:
        self._device = device
        self.tensor = torch.empty(size, dtype=torch.int32, device=device.kernels.device)

    def fill(self, values: Sequence[int] | Array) -> Tensor:
        return self._device.upload(np.array(values, np.int32), self.tensor[: len(values)])
