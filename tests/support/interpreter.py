"""Triton's interpreter, made to stand in for a GPU more closely than it does as shipped.

Its bfloat16 is wrong, its dot sums in an order that moves with the tile, and it follows any pointer. Here
bfloat16 rounds to even, a dot is a chain of 16-deep steps, and an access outside the arguments is an error.
Inline PTX is run too. It proves indexing and logic. A real GPU's bits are for `seriatim check-gpu` to show.
"""

import functools
import threading
import time
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from seriatim.kernels.triton.backend import TritonKernels
from seriatim.kernels.triton.tiles import Chip
from tests.support import ptx

# Few multiprocessors, so that small problems get wide tiles and share lanes as large ones do on a GPU.
CHIP = Chip(90, 2, 227 << 10)
LOCK = threading.RLock()  # The interpreter's state is global.
_Builder = interpreter.InterpreterBuilder
_Handle = interpreter.TensorHandle
_extents = []
_patched = set()
MAPPED = []  # The extents of memory that ranks share, which kernels reach by address.


def kernels(dtype):
    return TritonKernels(torch.device("cpu"), dtype, CHIP)


def _replace(owner, name):
    def decorate(new):
        old = getattr(owner, name)
        setattr(owner, name, functools.wraps(old)(lambda *args, **options: new(old, *args, **options)))

    return decorate


def _floats(handle):
    is_bfloat16 = handle.dtype.scalar == tl.bfloat16
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else handle.data


@_replace(_Builder, "cast_impl")
def _cast(old, builder, source, target):
    if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
        return _Handle(_floats(source), tl.float32)
    if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
        bits = np.ascontiguousarray(source.data).view(np.uint32)
        rounded = np.where(np.isnan(source.data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return _Handle(rounded.astype(np.uint16), tl.bfloat16)
    return old(builder, source, target)


@_replace(_Builder, "create_dot")
def _dot(old, builder, a, b, total, *precision):
    a = _floats(a).astype(np.float64)
    b = _floats(b).astype(np.float64)
    result = total.data
    for k in range(0, len(b), 16):
        result = (result + np.einsum("ik,kj->ij", a[:, k : k + 16], b[k : k + 16])).astype(np.float32)
    return _Handle(result, tl.float32)


def _check_addresses(addresses):
    if not np.size(addresses):
        return
    low = int(np.min(addresses))
    high = int(np.max(addresses))
    if any(start <= low and high < end for start, end in _extents):
        return
    if not np.any([(start <= addresses) & (addresses < end) for start, end in MAPPED], axis=0).all():
        raise IndexError("a kernel reached outside its arguments")


def _check_bounds(pointers, mask):
    live = np.asarray(mask.data, bool)
    _check_addresses(np.broadcast_to(pointers.data, live.shape)[live])


def _let_other_ranks_run():
    builder = interpreter.interpreter_builder
    kept = builder.grid_idx, builder.grid_dim, list(_extents)
    LOCK.release()
    time.sleep(0.001)
    LOCK.acquire()
    builder.grid_idx, builder.grid_dim, _extents[:] = kept


def _inline_asm(asm, constraints, args, dtype, is_pure, pack, **options):
    """Elements fill 32-bit registers, `pack` at a time."""
    asm, pack = (getattr(each, "value", each) for each in (asm, pack))
    if not asm:
        return args[0]
    arrays = np.broadcast_arrays(*(argument.handle.data for argument in args))
    inputs = [np.array(each).reshape(-1).view(f"u{each.itemsize * pack}") for each in arrays]
    result = ptx.run(asm, inputs, _check_addresses, _let_other_ranks_run)
    data = result.view(f"i{4 // pack}").reshape(arrays[0].shape)
    return tl.tensor(_Handle(data, dtype), tl.block_type(dtype, list(data.shape)))


tl.inline_asm_elementwise = _inline_asm
tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None  # Kernels never overlap here.


@_replace(_Builder, "create_masked_load")
def _load(old, builder, pointers, mask, *rest, **options):
    _check_bounds(pointers, mask)
    return old(builder, pointers, mask, *rest, **options)


@_replace(_Builder, "create_masked_store")
def _store(old, builder, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return old(builder, pointers, values, mask, *rest)


@_replace(_Builder, "create_atomic_rmw")
def _atomic(old, builder, operation, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return old(builder, operation, pointers, values, mask, *rest)


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@_replace(interpreter.GridExecutor, "__call__")
def _launch(old, executor, *arguments, **options):
    with LOCK, np.errstate(all="ignore"):
        tensors = (each.base if isinstance(each, TensorDescriptor) else each for each in arguments)
        _extents[:] = [_extent(each) for each in tensors if isinstance(each, torch.Tensor)]
        return old(executor, *arguments, **options)


@_replace(interpreter, "_patch_lang")
def _patch_language(old, function):
    """It is done again for every call of a device function, which took most of the time."""
    key = id(function.__globals__.get("tl")), id(function.__globals__.get("core"))
    if key not in _patched:
        _patched.add(key)
        old(function)
        # Triton 3.6's own needs an old NumPy.
        tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
    return SimpleNamespace(restore=lambda: None)  # This process never compiles.
