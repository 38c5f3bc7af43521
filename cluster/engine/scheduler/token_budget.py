"""Divides a step's token budget among the sequences that want it, so that no prompt holds up the rest.

Decodes come first, but leave prompts a quarter. Tenants share what prompts get equally. Half of a tenant's
part goes to its prompts in order, and half to the shortest first. Prompts of like length thus finish one
after another, and each finds the prefix of the last in the cache, while a short one passes a long one at
once.
"""

from collections.abc import Iterable

from seriatim.cluster.engine.scheduler.sequence import Sequence


def divide(budget: int, wants: dict[Sequence, int]) -> dict[Sequence, int]:
    """The least that each is given. `wants` is in the fair order, and the first always gets a token."""
    given = dict.fromkeys(wants, 0)

    def give(sequences: Iterable[Sequence], most: int) -> int:
        """Returns how many were taken."""
        left = most
        for sequence in sequences:
            taken = min(left, wants[sequence] - given[sequence])
            given[sequence] += taken
            left -= taken
        return most - left

    by_tenant: dict[str, list[Sequence]] = {}
    for sequence, want in wants.items():
        if want > 1:
            by_tenant.setdefault(sequence.request.tenant, []).append(sequence)
    budget -= give(wants, 1)
    budget -= give((each for each, want in wants.items() if want == 1), budget - budget // 4)
    modest_first = sorted(by_tenant.values(), key=lambda prompts: sum(map(wants.__getitem__, prompts)))
    for index, prompts in enumerate(modest_first):
        part = budget // (len(modest_first) - index)
        in_order = give(prompts, part // 2)
        shortest_first = sorted(prompts, key=lambda each: wants[each].bit_length())
        budget -= in_order + give(shortest_first, part - in_order)
    return given
