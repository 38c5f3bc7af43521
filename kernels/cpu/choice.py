"""Chooses a worker's CPU kernels, and checks the matrix instructions before any request depends on them."""

import torch

from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.cpu.features import matrix_instructions
from seriatim.kernels.cpu.jit import compile_lock

# Past one slab of inputs and one block of rows, and no multiple of any tile.
_ROWS = 101
_COLUMNS = 70
_DEPTH = 2100


def fault_of(kernels: CpuKernels) -> str | None:
    """What is wrong with a product of bfloat16 values, if anything."""
    draw = torch.Generator().manual_seed(0)
    x = torch.randn(_ROWS, _DEPTH, generator=draw).bfloat16().float()
    weight = torch.randn(_COLUMNS, _DEPTH, generator=draw).bfloat16()
    packed = kernels.pack_linear(weight)
    whole, parts = torch.empty(2, _ROWS, _COLUMNS)
    kernels.linear(x, packed, whole)
    if not (whole - x.double() @ weight.double().T).abs().max() < 0.01:
        return "a product was wrong"
    sizes = [1, 2, 3, 5, 8, 13, 17, 52]
    for rows, out in zip(x.split(sizes), parts.split(sizes), strict=True):
        kernels.linear(rows, packed, out)
    return None if torch.equal(whole, parts) else "a row's bits depended on the batch"


def choose_kernels(threads: int, may_round_inputs: bool) -> tuple[CpuKernels, str | None]:
    """The kernels, and a warning if they do without instructions that this CPU has."""
    if not may_round_inputs or (name := matrix_instructions()) is None:
        return CpuKernels(threads), None
    kernels = CpuKernels(threads, name)
    with compile_lock():
        fault = fault_of(kernels)
    if fault:
        return CpuKernels(threads), f"Not using {name}, with which {fault}. Please report it"
    return kernels, None
