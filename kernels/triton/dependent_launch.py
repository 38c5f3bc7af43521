"""Programmatic dependent launch (PDL): from Hopper on, a kernel is set up while the one before it runs."""

import triton
import triton.language as tl


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Wait until the last kernel's writes are complete, and let the next kernel be set up.

    It comes first in a kernel. A program that left before it could let the next kernel overtake the last.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
