"""What a runner needs of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy.typing as npt
from torch import Tensor

from seriatim.kernels.interface import Kernels

Array = npt.NDArray[Any]
Download = Callable[[], list[Array]]  # Waits for the copies, and gives them.
Work = Callable[[], object]


class Device(ABC):
    """Where kernels run, and how data gets there and back."""

    kernels: Kernels
    # Its work is queued and runs later, so the host can prepare one step while the last one runs.
    runs_ahead: bool

    @abstractmethod
    def upload(self, values: Array, out: Tensor | None = None) -> Tensor:
        """Copy to `out`, or to a new tensor, after all earlier work. `values` is free again at once."""

    @abstractmethod
    def download(self, *tensors: Tensor) -> Download:
        """Start copying the tensors as they stand after all earlier work."""

    def release_memory(self) -> None:  # noqa: B027
        """Give back what has been freed, so that another process can take it."""

    def capture(self, works: Sequence[Work]) -> list[Work]:
        """Quicker ways to do each work again, on the same buffers and one at a time."""
        return list(works)
