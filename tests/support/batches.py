from itertools import accumulate, takewhile

import torch

from seriatim.kernels.interface import AttentionMetadata


def batch_of(seq_indices, positions, counts, tables, spare=0):
    """`counts` has each sequence's tokens. As in a graph, there is room for `spare` more of each kind."""
    decodes = len(list(takewhile(lambda count: count == 1, counts)))
    starts = [0, *accumulate(counts)]
    return AttentionMetadata(
        torch.as_tensor(seq_indices).int(),
        torch.as_tensor(positions).int(),
        torch.tensor(starts + starts[-1:] * 2 * spare).int(),
        tables,
        torch.tensor([decodes, len(counts)]).int(),
        max_decodes=decodes + spare,
        max_prompts=len(counts) - decodes + spare,
    )
