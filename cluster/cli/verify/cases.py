"""The prompts that the checks share."""

import random

from seriatim.cluster.cli.verify.answer import Json
from seriatim.cluster.cli.verify.server import Server

SAMPLED = {"temperature": 1.0, "top_p": 0.95, "seed": 7}
STORY = "Invent a story about a lighthouse keeper and a very odd parcel. It begins:"
_THINGS = ["ferry", "orchard", "kiln", "glacier", "archive", "harbour", "loom", "comet", "mill", "bridge"]
_VERBS = ["outlasted", "faced", "supplied", "hid", "followed", "woke", "rivalled", "sheltered"]


def passage(seed: int | str, num_characters: int) -> str:
    """Sentences that the seed decides, and a question that has no one answer."""
    draw = random.Random(seed)
    text = ""
    while len(text) < num_characters:
        text += f"The {draw.choice(_THINGS)} {draw.choice(_VERBS)} the {draw.choice(_THINGS)}. "
    return f"{text}What happened next?"


def long_size(server: Server) -> int:
    """In characters, which are at worst a token each."""
    return min(1500, server.context // 3)


def plain_cases(server: Server) -> dict[str, Json]:
    names = {"messages": "chat", "prompt": "completion"}
    cases = {"a long prompt": server.body("messages", passage(0, long_size(server)))}
    for route in server.routes:
        cases[f"a greedy {names[route]}"] = server.body(route, STORY)
        cases[f"a sampled {names[route]}"] = server.body(route, STORY, **SAMPLED)
    return cases


async def warm(server: Server, body: Json) -> None:
    """So that what a cache changes is blamed on the cache alone."""
    await server.ask({**body, "max_tokens": 1})
