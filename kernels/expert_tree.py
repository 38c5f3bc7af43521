"""The order in which experts' outputs are added, which is the same however they are spread over ranks.

Expert ids are cut into ranges. Each range is summed on its own, and the sums meet in a binary tree.
"""

EXPERT_RANGES = 8


def experts_in(ranges: range, num_experts: int) -> range:
    return range(ranges.start * num_experts // EXPERT_RANGES, ranges.stop * num_experts // EXPERT_RANGES)


def subtrees(ranges: range, within: range = range(EXPERT_RANGES)) -> list[range]:
    """The fewest whole subtrees that cover these ranges."""
    if ranges.start <= within.start and within.stop <= ranges.stop:
        return [within]
    if ranges.stop <= within.start or within.stop <= ranges.start:
        return []
    half = len(within) // 2
    return subtrees(ranges, within[:half]) + subtrees(ranges, within[half:])
