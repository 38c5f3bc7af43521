"""GPTQ Int4 tensors.

qweight is [in / 8, out], with eight inputs in a word, and qzeros is [groups, out / 8], with eight outputs.
In both the first is in the lowest bits. scales is [groups, out], and g_idx has each input's group.
"""

import torch
from torch import Tensor

from seriatim.kernels.matrices import CODES_PER_WORD, FourBit, int4_scales, unpack_codes
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.methods import Gptq
from seriatim.workers.loader.reader import Weights

TENSORS = ("qweight", "qzeros", "scales", "g_idx")
_SYMMETRIC_ZERO = 8
_SHUFFLED_AT_ONCE = 1 << 15  # Words, which take eight times the room meanwhile.


def read_gptq(weights: Weights, gptq: Gptq, name: str, shape: tuple[int, int], rows: range) -> FourBit:
    width, depth = shape
    if width % CODES_PER_WORD or depth % CODES_PER_WORD:
        raise StartupError(f"GPTQ needs sizes that are multiples of 8, and {name} has shape {shape}")
    group_size, own = gptq.group_size or depth, slice(rows.start, rows.stop)
    groups = -(-depth // group_size)
    words = weights.take(f"{name}.qweight", (depth // CODES_PER_WORD, width), torch.int32)[:, own].T
    scales = weights.take(f"{name}.scales", (groups, width), torch.float32)[:, own]

    first, skipped = divmod(rows.start, CODES_PER_WORD)
    stored = weights.take(f"{name}.qzeros", (groups, width // CODES_PER_WORD), torch.int32)
    packed = stored[:, first : -(-rows.stop // CODES_PER_WORD)]
    # GPTQModel lowers a whole word at once, so a zero point of 0 borrows from its neighbour. This repays it.
    zeros = unpack_codes(packed + 0x11111111 if gptq.lowered_zeros else packed)[:, skipped:][:, : len(rows)]
    if gptq.symmetric and (zeros != _SYMMETRIC_ZERO).any():
        raise StartupError(
            f"the quantization_config says sym, but the zero points of {name} are not all {_SYMMETRIC_ZERO}. "
            "Its sym or its checkpoint_format (gptq or gptq_v2) is wrong"
        )
    order = (
        _order(weights, name, depth, group_size) if gptq.desc_act or weights.has(f"{name}.g_idx") else None
    )
    words = words if order is None else _shuffled(words, order)
    return FourBit(words, int4_scales(scales, zeros).T, group_size, order)


def _order(weights: Weights, name: str, depth: int, group_size: int) -> Tensor | None:
    """The inputs sorted by group, unless they are already."""
    stored, plain = weights.take(f"{name}.g_idx", (depth,), torch.int32)[:].cpu(), torch.arange(depth)
    groups, order = stored.sort(stable=True)
    if (groups != plain // group_size).any():
        raise StartupError(f"the tensor {name}.g_idx does not put {group_size} inputs in each group")
    return None if torch.equal(order, plain) else order.int()


def _shuffled(words: Tensor, order: Tensor) -> Tensor:
    shuffled, step = torch.zeros(words.shape, dtype=torch.int32), max(1, _SHUFFLED_AT_ONCE // words.shape[1])
    for source, target in zip(words.split(step), shuffled.split(step), strict=True):
        codes = unpack_codes(source)[:, order]
        for place in range(CODES_PER_WORD):
            target.bitwise_or_(codes[:, place::CODES_PER_WORD] << 4 * place)
    return shuffled
