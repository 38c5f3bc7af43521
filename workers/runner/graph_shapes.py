"""The sizes of pass that are captured as CUDA graphs, and which of them a step is padded to."""

from collections.abc import Sequence
from typing import NamedTuple

from seriatim.workers.config.worker import WorkerConfig

# Past the last of each, a step is long enough to hide its own launches.
DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 256, 16), *range(256, 513, 32))
MIXED_SIZES = (16, 32, 48, 64, 96, 128, *range(192, 513, 64), *range(640, 2049, 128))
# Attention launches programs for as many sequences as a graph allows, and the idle ones take time too.
# So each mixed size has a graph for a few decodes and one for any number, and neither takes many prompts.
FEW_DECODES = 32
MOST_PROMPTS = 32


class PassShape(NamedTuple):
    """A pass's size, or for a graph the most that it takes. A decode has one token, and a prompt more."""

    tokens: int
    decodes: int
    prompts: int

    def holds(self, other: "PassShape") -> bool:
        return self.tokens >= other.tokens and self.decodes >= other.decodes and self.prompts >= other.prompts


def graph_shapes(config: WorkerConfig) -> list[PassShape]:
    """Smallest first."""
    most_rows = max(config.max_decode_rows, config.max_draft_rows)
    shapes = {PassShape(rows, rows, 0) for rows in (min(size, most_rows) for size in DECODE_SIZES)}
    for size in MIXED_SIZES:
        tokens = min(size, config.max_num_batched_tokens)
        if prompts := min(MOST_PROMPTS, config.max_num_seqs, tokens // 2):
            decodes = min(config.max_num_seqs - 1, tokens - 2)
            shapes |= {PassShape(tokens, most, prompts) for most in (min(decodes, FEW_DECODES), decodes)}
    return sorted(shapes, key=lambda shape: (shape.tokens, shape.prompts, shape.decodes))


def smallest_holding(shapes: Sequence[PassShape], wanted: PassShape) -> PassShape | None:
    """Decodes alone never take a mixed graph, which would launch prefill attention for nothing."""
    return next((s for s in shapes if bool(s.prompts) == bool(wanted.prompts) and s.holds(wanted)), None)
