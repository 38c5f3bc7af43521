import pytest
import torch

from tests.support import interpreter


@pytest.fixture
def kernels(dtype):
    torch.manual_seed(0)
    return interpreter.kernels(dtype)
