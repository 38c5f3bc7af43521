import pytest
import torch

from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.reference.backend import ReferenceKernels


@pytest.fixture
def backend():
    """It is called with a thread count."""
    return CpuKernels


@pytest.fixture
def kernels(backend):
    torch.manual_seed(0)
    return backend(2)


@pytest.fixture
def reference():
    return ReferenceKernels()


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=str)
def dtype(request):
    return request.param
