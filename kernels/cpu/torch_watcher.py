"""Notices whether torch itself writes to any tensor within a block of code."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ALLOCATING = (torch.ops.aten.empty, torch.ops.aten.new_empty)


class TorchWatcher(TorchDispatchMode):
    """A context in which anything but a view or an empty tensor sets `has_written`."""

    has_written = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would spend seconds importing its compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_written |= not (func.is_view or func.overloadpacket in _ALLOCATING)
        return func(*args, **(kwargs or {}))
