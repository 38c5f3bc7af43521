"""The compilers behind the Triton kernels, as far as they can change a result."""

import os
import re

import triton
from triton.backends.nvidia.compiler import get_ptxas_version

# Triton's own switches, which hold Hopper and Blackwell to mma.sync, the instruction that short tiles use.
MMA_SYNC_SWITCHES = ("DISABLE_MMA_V3", "DISABLE_MMA_V5")


def ptxas_version(capability: int) -> str:
    """Of the assembler that Triton runs for this generation, which the user may have replaced."""
    printed: str = get_ptxas_version(capability)
    found = re.search(r"\bV(\d+\.\d+\.\d+)", printed)
    return found[1] if found else printed.strip()


def identity(capability: int) -> dict[str, str]:
    switches = {name: os.environ[name] for name in MMA_SYNC_SWITCHES if name in os.environ}
    return {"triton": triton.__version__, "ptxas": ptxas_version(capability), **switches}
