"""The instructions that the CPU kernels are compiled for."""

import ctypes

import numba
from numba.core import codegen

_FEATURES = (
    codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_AVX512_BF16 = "+avx512bf16" in _FEATURES
HAS_AMX = "+amx-bf16" in _FEATURES
_IS_AMD = "+sse4a" in _FEATURES

_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18


def matrix_instructions() -> str | None:
    """The name of this CPU's bfloat16 instructions, if they are faster than float32's and Linux allows them.

    Intel's AVX512-BF16 multiplies no faster than its float32 does.
    """
    if HAS_AMX:
        is_allowed = ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0
        return "amx-bf16" if is_allowed else None
    return "avx512-bf16" if HAS_AVX512_BF16 and _IS_AMD else None
