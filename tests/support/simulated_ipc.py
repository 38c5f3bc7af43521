"""A stand-in for cupy.cuda.runtime's sharing of a GPU's memory: anonymous files, mapped by each rank."""

import ctypes
import mmap
import os

from tests.support import interpreter

_files = {}
_mappings = []
can_open = True


def _map(descriptor):
    _mappings.append(memory := mmap.mmap(descriptor, 0))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    interpreter.MAPPED.append((address, address + len(memory)))
    return address


def malloc(size):
    descriptor = os.memfd_create("gpu")
    os.write(descriptor, b"\xff" * size)
    _files[address := _map(descriptor)] = descriptor
    return address


def memset(address, value, size):
    ctypes.memset(address, value, size)


def deviceSynchronize():
    pass


def ipcGetMemHandle(address):
    return f"/proc/{os.getpid()}/fd/{_files[address]}".encode().ljust(64, b"\0")


def ipcOpenMemHandle(handle):
    if not can_open:
        raise RuntimeError("cudaErrorPeerAccessUnsupported")
    with open(handle.rstrip(b"\0"), "r+b") as file:  # noqa: PTH123
        return _map(file.fileno())
