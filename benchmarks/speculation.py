"""What n-gram drafts gain and lose, over HTTP, with two servers that take turns.

python benchmarks/speculation.py [--rounds N] [--speculative-config JSON]
"""

import argparse
import asyncio
import statistics
import sys
import time
from typing import Any

from seriatim.cluster.cli.remote import positive
from seriatim.cluster.cli.target import Target
from serving import SMOLLM2, WARM_UP, measure, paused, ratio, server, wait_until_quiet

_PASSAGE = (
    "The harbour at Wrenmouth dries out twice a day. When the tide leaves, the fishing boats settle on the "
    "mud and lean against the wall, and their owners walk out to scrape the hulls. The water comes back "
    "through a narrow channel on the eastern side, slowly at first and then faster than a person can walk. A"
    " bell on the old customs house rings one hour before that happens. Visitors who ignore it are collected"
    " by the pilot, who charges nothing but writes their names in a book that is kept open on the counter of"
    " the post office."
)
_QUOTE = f"Repeat this text word for word:\n\n{_PASSAGE}"
_SUBJECTS = ("tides", "bread", "glaciers", "chess", "bees", "bridges", "comets", "violins")
_ESSAYS = [f"Write a long essay about {subject}." for subject in _SUBJECTS]
# Each is its clients' messages, and a temperature.
CASES = {
    "One stream that quotes its prompt": ([_QUOTE], 0.0),
    "The same, sampled at temperature 0.7": ([_QUOTE], 0.7),
    "One essay": (_ESSAYS[:1], 0.0),
    "One essay at temperature 1": (_ESSAYS[:1], 1.0),
    "4 essays at temperature 1": (_ESSAYS[:4], 1.0),
    "32 essays at temperature 1": (4 * _ESSAYS, 1.0),
}
_MAX_TOKENS = 112


async def ask(url: str, messages: list[str], temperature: float, seed: int) -> tuple[float, list[Any]]:
    """Output tokens a second, and the answers. A salt keeps the prompts out of the cache."""
    target = Target(url)
    async with target.session() as session:

        async def one(index: int, message: str) -> Any:
            body = {
                "messages": [{"role": "user", "content": message}],
                "max_tokens": _MAX_TOKENS,
                "temperature": temperature,
                "seed": 100 * seed + index,
                "cache_salt": str(time.time()),
                "logprobs": True,
            }
            async with session.post(
                target.route("chat/completions"), json=body, raise_for_status=True
            ) as reply:
                return await reply.json()

        started = time.perf_counter()
        replies = await asyncio.gather(*(one(*each) for each in enumerate(messages)))
        tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
        return tokens / (time.perf_counter() - started), [reply["choices"] for reply in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--speculative-config", default='{"method": "ngram"}')
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    cases = {name: CASES[name] for name in arguments.cases}
    flags = ["--speculative-config", arguments.speculative_config]
    with server(arguments.model, flags) as drafting, server(arguments.model, []) as plain:
        for url, process in (drafting, plain):
            measure(url, WARM_UP)
            wait_until_quiet(process)
        speeds = {name: (list[float](), list[float]()) for name in cases}
        for seed in range(arguments.rounds):
            answers: dict[str, set[str]] = {name: set() for name in cases}
            for name, case in cases.items():
                for side in (seed % 2, 1 - seed % 2):
                    with paused((plain, drafting)[side][1]):
                        speed, choices = asyncio.run(ask((drafting, plain)[side][0], *case, seed))
                    speeds[name][side].append(speed)
                    answers[name].add(repr(choices))
                if len(answers[name]) > 1:
                    sys.exit(f"drafts changed an answer: {name}, seed {seed}")
    print("| Case | With drafts, output tokens/s | Without | Ratio (range) |\n|---|---|---|---|")
    for name, sides in speeds.items():
        print(
            f"| {name} | {' | '.join(f'{statistics.median(side):.0f}' for side in sides)} | {ratio(*sides)} |"
        )


if __name__ == "__main__":
    main()
