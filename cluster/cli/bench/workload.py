"""What a benchmark sends."""

import random
from dataclasses import dataclass

# Ordinary tokens in every common vocabulary: past the control tokens at its start, and short of its end.
TOKEN_RANGE = range(1000, 30000)


@dataclass(frozen=True)
class Workload:
    """The number of clients and requests, and their lengths."""

    clients: int
    input_tokens: int
    output_tokens: int
    requests: int

    def prompts(self, seed: int | None, ids: range = TOKEN_RANGE) -> list[list[int]]:
        """Token ids, so that lengths are exact on any server, and random, so that no cache holds them."""
        draw = random.Random(seed)
        return [draw.choices(ids, k=self.input_tokens) for _ in range(self.requests)]


WORKLOADS = {
    "batch": Workload(clients=32, input_tokens=128, output_tokens=64, requests=32),
    "prefill": Workload(clients=1, input_tokens=1024, output_tokens=1, requests=4),
    "single": Workload(clients=1, input_tokens=16, output_tokens=128, requests=4),
}
