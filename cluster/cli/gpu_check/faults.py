"""What must not be in a compiled kernel, read from the compiler's output."""

import re
from collections.abc import Iterator, Mapping

from seriatim.cluster.cli.gpu_check.machine_code import MachineCode
from seriatim.kernels.triton.tiles import Chip

TENSOR_CORES = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)")
_MATMULS = (
    "linear",
    "persistent_linear",
    "grouped_linear",
    "prefill",
    "decode_splits",
    "lora_shrink",
    "lora_expand",
)
_FIRST_ACCESS = re.compile(r"griddepcontrol\.wait|\b(?:ld|st|atom|red)\.(?:\w+\.)*global|cp\.async|\bret;")


def _free_sums(ttir: str) -> Iterator[str]:
    """The shapes of float reductions over more than two elements, whose order the compiler chooses."""
    pattern = r'"tt\.reduce".*?axis = (\d+).*?\}\) : \(tensor<([\dx]+)x\w+>'
    for found in re.finditer(pattern, ttir, re.DOTALL):
        if "arith.addf" in found[0] and int(found[2].split("x")[int(found[1])]) > 2:
            yield found[2]


def source_faults(name: str, asm: Mapping[str, str], dtype: str, is_dependent: bool) -> Iterator[str]:
    """From Triton's stages. `is_dependent` says that the kernel may start before the last one has ended."""
    for shape in _free_sums(asm["ttir"]):
        yield f"sums {shape} in the compiler's order"
    if name in _MATMULS and dtype != "float32" and not TENSOR_CORES.search(asm["ptx"]):
        yield "uses no tensor cores"
    if set(re.findall(r"kWidth = (\d+)", asm["ttgir"])) - {"2"}:
        yield "feeds K to the tensor cores in another order"
    if is_dependent and _FIRST_ACCESS.findall(asm["ptx"])[:1] != ["griddepcontrol.wait"]:
        yield "does not wait for the last kernel before it touches memory"


def machine_faults(code: MachineCode, shared_bytes: int, chip: Chip) -> Iterator[str]:
    if shared_bytes > chip.shared_bytes:
        yield f"does not fit in {chip.shared_bytes} bytes of shared memory"
    if overwritten := code.overwritten_operands():
        yield f"overwrites the registers of a wgmma in flight, at {overwritten[0].address:#x}"
