"""Runs the kernels' inline PTX, which Triton's interpreter cannot. It knows only their instructions."""

import ctypes
import functools
import re

import numpy as np
import torch

_INTEGER = {
    "mov": lambda a: a,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "add": np.add,
    "sub": np.subtract,
}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "ge": np.greater_equal}


def _lop3(a, b, c, table):
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return functools.reduce(np.bitwise_or, (term for i, term in enumerate(terms) if int(table[0]) >> i & 1))


def _fma_pairs(kind, *words):
    """The kernels' every product and sum is exact in float32, or overflows as it would, so it rounds once."""
    dtype = {"bf16x2": torch.bfloat16, "f16x2": torch.float16}[kind]
    with torch.utils._python_dispatch._disable_current_modes():
        a, b, c = (
            torch.from_numpy(each.astype(np.uint32).view(np.int16)).view(dtype).double() for each in words
        )
        return (a * b + c).float().to(dtype).view(torch.int16).numpy().view(np.uint32)


@functools.cache
def _parse(text):
    program = []
    labels = {}
    text = re.sub(r"[{}]", "", text)
    for statement in filter(None, map(str.strip, re.split(r"(?<=:)|;", text))):
        if statement.endswith(":"):
            labels[statement[:-1]] = len(program)
        elif not statement.startswith(".reg"):
            guard, opcode, operands = re.fullmatch(r"(?:@(\w+) )?(\S+) (.*)", statement).groups()
            program.append((guard, opcode.split("."), [each.strip(" []") for each in operands.split(",")]))
    return program, labels


def run(text, inputs, check_address, on_spin):
    """$0 for each thread, from a row of `inputs` for each of $1 and on. Diverged threads take turns."""
    program, labels = _parse(text)
    threads = len(inputs[0])
    registers = {f"${index}": values.astype(np.uint64) for index, values in enumerate(inputs, 1)}
    places = np.zeros(threads, int)

    def register(name):
        return registers.setdefault(name, np.zeros(threads, np.uint64))

    def word(address):
        check_address(int(address))
        return ctypes.c_uint32.from_address(int(address))

    while (places < len(program)).any():
        for place in np.unique(places[places < len(program)]):
            guard, (name, *types), (first, *sources) = program[place]
            active = places == place
            places[active] += 1
            if guard:
                active &= register(guard) != 0
            values = [
                np.full(active.sum(), int(each, 0), np.uint64)
                if each[0].isdigit()
                else register(each)[active]
                for each in sources
            ]
            if name == "bra":
                places[active] = labels[first]
                if labels[first] <= place and active.any():
                    on_spin()
            elif name == "st":
                for address, value in zip(register(first)[active], values[0], strict=True):
                    word(address).value = int(value)
            elif name == "ld":
                register(first)[active] = [word(address).value for address in values[0]]
            elif name == "setp":
                signed = (each.astype(np.uint32).view(np.int32) for each in values)
                register(first)[active] = _COMPARISONS[types[0]](*signed)
            elif name == "fma":
                register(first)[active] = _fma_pairs(types[-1], *values)
            else:
                register(first)[active] = (_lop3 if name == "lop3" else _INTEGER[name])(*values) & 0xFFFFFFFF
    return register("$0").astype(np.uint32)
