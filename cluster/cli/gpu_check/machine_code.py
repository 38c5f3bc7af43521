"""Reads a compiled kernel's machine code (SASS): its registers, its loops, and one fault of old ptxas."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_MATRIX_OPCODES = ("HMMA", "HGMMA", "UTCHMMA")
# These list a predicate before the register that they write.
_PREDICATE_FIRST = ("SHFL", "LOP3", "ATOM")
_REGISTERS_WRITTEN = {"64": 2, "WIDE": 2, "2": 2, "128": 4, "4": 4}
_OPERAND_REGISTERS = 4  # Of a wgmma's left operand, in each thread.

# The left operands' registers: those of each committed group of wgmmas, and last those of the open one.
_InFlight = tuple[frozenset[int], ...]


@dataclass(frozen=True)
class Instruction:
    """One line of SASS."""

    address: int
    opcode: str
    operands: tuple[str, ...] = ()
    is_predicated: bool = False

    @property
    def target(self) -> int | None:
        return int(self.operands[-1], 16) if self.opcode.startswith("BRA") else None

    @property
    def written(self) -> set[int]:
        first, *rest = self.operands or ("",)
        if self.opcode.startswith(_PREDICATE_FIRST) and first.startswith("P"):
            first = rest[0]
        if (register := _register(first)) is None:
            return set()
        name, *suffixes = self.opcode.split(".")
        count = 2 if name == "CS2R" else max((_REGISTERS_WRITTEN.get(s, 1) for s in suffixes), default=1)
        return set(range(register, register + count))


@dataclass(frozen=True)
class MachineCode:
    """What ptxas made of one kernel."""

    registers: int  # For each thread.
    spilled_bytes: int
    instructions: Sequence[Instruction]

    def matrix_loop(self) -> list[Instruction]:
        """The innermost loop that multiplies on the tensor cores, or nothing if there is none."""
        loops = [
            [each for each in self.instructions if branch.target <= each.address <= branch.address]
            for branch in self.instructions
            if branch.target is not None and branch.target < branch.address
        ]
        multiplying = (loop for loop in loops if any(i.opcode.startswith(_MATRIX_OPCODES) for i in loop))
        return min(multiplying, key=len, default=[])

    def overwritten_operands(self) -> list[Instruction]:
        """The instructions that write a register which a wgmma may still be reading, on any path."""
        places = {each.address: place for place, each in enumerate(self.instructions)}
        found: dict[Instruction, None] = {}
        seen: set[tuple[int, _InFlight]] = set()
        pending: list[tuple[int, _InFlight]] = [(0, (frozenset(),))]
        while pending:
            place, in_flight = state = pending.pop()
            if state in seen or place == len(self.instructions):
                continue
            seen.add(state)
            instruction = self.instructions[place]
            if any(instruction.written & group for group in in_flight):
                found[instruction] = None
            in_flight = _after(instruction, in_flight)
            pending += [(following, in_flight) for following in _successors(instruction, place, places)]
        return list(found)


def _register(operand: str) -> int | None:
    found = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return int(found[1]) if found else None


def _after(instruction: Instruction, in_flight: _InFlight) -> _InFlight:
    *committed, opened = in_flight
    if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
        kept = int(instruction.operands[-1], 16)
        committed = committed[-kept:] if kept else []
    elif instruction.opcode.startswith("HGMMA"):
        if (first := _register(instruction.operands[1])) is not None:
            opened |= set(range(first, first + _OPERAND_REGISTERS))
        if instruction.operands[-1] == "gsb0":
            committed = [*committed, opened]
            opened = frozenset()
    if len(committed) > 8:  # No wait leaves more in flight, so older groups end together.
        committed = [committed[0] | committed[1], *committed[2:]]
    return (*committed, opened)


def _successors(instruction: Instruction, place: int, places: dict[int, int]) -> Iterator[int]:
    if instruction.target is not None:
        yield places[instruction.target]
    is_conditional = instruction.is_predicated or len(instruction.operands) > 1
    if is_conditional or not instruction.opcode.startswith(("BRA", "EXIT", "RET")):
        yield place + 1


def parse_sass(text: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), opcode, tuple(filter(None, operands.split(", "))), bool(predicate))
        for address, predicate, opcode, operands in _INSTRUCTION.findall(text)
    ]


def disassemble(cubin: bytes) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    if (usage := re.search(r"REG:(\d+) STACK:(\d+)", text)) is None:
        raise RuntimeError("cuobjdump reported no resource usage")
    return MachineCode(int(usage[1]), int(usage[2]), parse_sass(text))
