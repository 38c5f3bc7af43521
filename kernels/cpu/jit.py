"""Compiling kernels, and keeping the machine code on disk."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy.typing as npt
from filelock import FileLock

from seriatim.kernels.cache_dir import cache_dir

Array = npt.NDArray[Any]
_F = TypeVar("_F", bound=Callable[..., Any])

prange = cast(type[range], numba.prange)
# Widens an index, and signs a prange's: Numba makes a float of a signed plus an unsigned integer.
int64 = cast(type[int], numba.int64)


@cache
def code_dir() -> Path:
    """A folder named for all the kernel sources.

    Numba itself notices only edits to a function's own file, not to what it calls in another.
    """
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *sorted(here.parent.glob("*.py"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    folder = cache_dir() / "kernels" / digest
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="seriatim-kernels-"))
    return folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp(prefix="seriatim-kernels-"))


def compile_lock() -> FileLock:
    """Held while kernels first run, so that one process on a node compiles and the others load."""
    return FileLock(code_dir() / "compile.lock")


def routine(function: _F) -> _F:
    """Compile a function that only kernels call. Nothing here uses fast-math, so no sum is reordered."""
    return cast(_F, numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True))


def kernel(function: _F) -> _F:
    """Compile an entry point. If it has a `prange` loop, that runs on the thread pool."""
    parallel = "prange" in function.__code__.co_names
    outer = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(code_dir())
    try:
        return cast(_F, numba.njit(function, error_model="numpy", nogil=True, parallel=parallel, cache=True))
    finally:
        numba.config.CACHE_DIR = outer
