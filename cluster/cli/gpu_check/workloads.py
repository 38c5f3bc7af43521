"""The work on which Seriatim and the baselines are timed."""

import random
from typing import Any, NamedTuple

from seriatim.cluster.cli.gpu_check.models import all_scaled, scaled
from seriatim.workers.config.model import ModelSpec

SATURATED = "saturated, a token"
SAMPLING: dict[str, Any] = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


class Workload(NamedTuple):
    """One step: so many streams decode a token after their context, and one new prompt is computed whole."""

    streams: int
    context: int
    prompt: int = 0

    def __str__(self) -> str:
        if not self.prompt:
            return f"decode, {self.streams} × {self.context}"
        if not self.streams:
            return f"prefill, {self.prompt}"
        return f"mixed, {self.streams} × {self.context} and {self.prompt}"


def workloads(spec: ModelSpec) -> list[Workload]:
    """The headline first."""
    context = scaled(spec, 1024)
    return [
        *(Workload(streams, context) for streams in all_scaled(spec, 4, 1, 64, 256)),
        # Each plan in flight has a prompt, which would otherwise take a stream's place.
        Workload(min(scaled(spec, 32), most_streams(spec) - 3), context, scaled(spec, 96)),
        Workload(0, 0, scaled(spec, 8192)),
    ]


def longest_sequence(spec: ModelSpec) -> int:
    return min(spec.max_positions, 8192 + 16)


def most_streams(spec: ModelSpec) -> int:
    return scaled(spec, 256)


def random_prompt(spec: ModelSpec, length: int, draw: random.Random) -> tuple[int, ...]:
    return tuple(draw.choices(range(spec.vocab_size), k=length))


def saturating_requests(spec: ModelSpec) -> list[tuple[tuple[int, ...], int]]:
    """Prompts and output lengths: twice what can run at once, and mixed, so that they share steps."""
    draw = random.Random(0)
    most = scaled(spec, 512)
    lengths = [(draw.randint(1, most), draw.randint(1, most)) for _ in range(2 * most_streams(spec))]
    return [(random_prompt(spec, prompt, draw), output) for prompt, output in lengths]
