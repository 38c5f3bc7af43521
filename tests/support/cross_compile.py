"""Prints the assembly of the CPU kernels for another CPU: `python -m tests.support.cross_compile CPU`.

Nothing that it compiles is run. For x86 it compiles only the product of bfloat16 pairs.
"""

import os
import re
import sys
import tempfile

_AVX512 = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512bf16"
_FEATURES = {"znver4": _AVX512, "sapphirerapids": f"{_AVX512},+amx-tile,+amx-bf16", "aarch64": "+f16c"}


# With no AVX2 among the features, the kernels take the path that names no x86 instruction.


def main(cpu, cache):
    is_arm = cpu == "aarch64"
    os.environ["NUMBA_CPU_NAME"] = "generic" if is_arm else cpu
    os.environ["NUMBA_CPU_FEATURES"] = _FEATURES[cpu]
    os.environ["SERIATIM_CACHE_DIR"] = cache
    import llvmlite.binding as llvm
    import numba
    import torch

    from seriatim.kernels.cpu.backend import CpuKernels
    from seriatim.kernels.matrices import Encoding, Linear, Quantized
    from seriatim.kernels.warm_up import warm_up, warm_up_weights

    compiled = {}

    class Compiling(CpuKernels):
        def _run(self, kernel, *arguments):
            signature = tuple(map(numba.typeof, arguments))
            kernel.compile(signature)
            compiled[kernel, signature] = None

    if not is_arm:
        codes, escapes = torch.empty(2, 1, 8, 96, dtype=torch.uint16)
        weight = Linear(codes, None, 32, 32, headers=torch.empty(1, 8, dtype=torch.int32), escapes=escapes)
        Compiling(1, cpu).linear(torch.empty(1, 32), weight, torch.empty(1, 32))
        print(*(kernel.inspect_asm(signature) for kernel, signature in compiled))
        return
    kernels = Compiling()
    warm_up(kernels, torch.bfloat16)
    words = torch.zeros(32, 4, dtype=torch.int32)
    mxfp4 = Quantized(Encoding.MXFP4, words, torch.zeros(32, 1, dtype=torch.uint8), 32)
    lone = kernels.pack_linear(Quantized(Encoding.GPTQ_INT4, words, words[:, :1], 32))
    fp8 = kernels.pack_linear(Quantized(Encoding.FP8, words.byte(), words[:, :1].float(), 4))
    warm_up_weights(kernels, [lone, fp8], [kernels.pack_experts([(mxfp4, None)], 1)])
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1")
    for kernel, signature in compiled:
        # Compiling for this CPU has left an x86 intrinsic in Numba's own reference counting.
        text = kernel.inspect_llvm(signature).replace("@llvm.x86.atomic.", "@atomic.")
        module = llvm.parse_assembly(re.sub(r"(declare .*@atomic\..*) immarg", r"\1", text))
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        print(f"KERNEL {kernel.__name__}\n{machine.emit_assembly(module)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
