"""The host's own cores, where work is done by the time a call returns."""

import torch
from torch import Tensor

from seriatim.kernels.interface import Kernels
from seriatim.workers.devices.base import Array, Device, Download


class Host(Device):
    """The CPU as a device."""

    runs_ahead = False

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def upload(self, values: Array, out: Tensor | None = None) -> Tensor:
        source = torch.from_numpy(values)
        return source.clone() if out is None else out.copy_(source)

    def download(self, *tensors: Tensor) -> Download:
        copies = [tensor.numpy().copy() for tensor in tensors]
        return lambda: copies
