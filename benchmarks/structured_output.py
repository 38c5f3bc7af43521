"""What constraints cost, and whether their answers are valid, through a real server.

python benchmarks/structured_output.py [--no-speed] [--problems FILE] [--schemas FILE] [-- SERVER FLAGS]
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
import jsonschema
from referencing import Registry

from serving import server

Json = dict[str, Any]


def closed(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def array(items: Json, least: int, most: int) -> Json:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


TEXT = {"type": "string"}
TIMED = {
    "a schema in xgrammar": {
        "guided_json": closed(pets=array(closed(name=TEXT, age={"type": "integer"}), 2, 3))
    },
    "a schema in llguidance": {
        "guided_json": closed(pets=array(closed(name=TEXT | {"maxLength": 20}), 3, 5))
    },
    "json_object": {"response_format": {"type": "json_object"}},
}
GRID = closed(g=array(array(TEXT, 6, 12), 6, 12))
# Checking its one value against its pattern would take for ever.
ENDLESS = {"enum": [{"a" * 60 + "!": 1}], "patternProperties": {"^(a+)+$": {}}}


@dataclass
class Answer:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    ending: str | None = None  # The finish reason, or the error's code.
    message: str = ""
    arrivals: list[float] = field(default_factory=list, compare=False)

    def take(self, reply: Json) -> None:
        if "error" in reply:
            self.ending = reply["error"]["code"] or "error"
            self.message = reply["error"]["message"]
            return
        (choice,) = reply["choices"]
        self.text += (choice.get("delta") or choice["message"])["content"]
        self.tokens += choice["token_ids"]
        self.ending = choice["finish_reason"]
        self.arrivals.append(time.perf_counter())


def chat(question: str, max_tokens: int, **fields: Any) -> Json:
    common = {"seed": 1, "template_date": "2030-01-02", "return_token_ids": True, "stream": True}
    return {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens, **common, **fields}


async def ask(session: aiohttp.ClientSession, body: Json) -> Answer:
    answer = Answer()
    async with session.post("/v1/chat/completions", json=body) as response:
        if response.content_type == "application/json":
            answer.take(await response.json())
        async for line in response.content:
            if line.startswith(b"data: {"):
                answer.take(json.loads(line[6:]))
    return answer


async def ask_all(session: aiohttp.ClientSession, bodies: Sequence[Json], clients: int) -> list[Answer]:
    seq_indices = asyncio.Semaphore(clients)

    async def in_turn(body: Json) -> Answer:
        async with seq_indices:
            return await ask(session, body)

    return await asyncio.gather(*map(in_turn, bodies))


def verdict(answer: Answer, schema: Json) -> str:
    if answer.ending != "stop":
        return {"length": "hit max_tokens", "invalid_constraint": "refused"}.get(
            answer.ending or "", "FAILED"
        )
    try:
        jsonschema.validators.validator_for(schema)(schema, registry=Registry()).validate(
            json.loads(answer.text)
        )
    except (ValueError, jsonschema.ValidationError):
        return "INVALID"
    return "valid"


def judge(answers: Sequence[Answer], schemas: Sequence[Json]) -> bool:
    verdicts = list(map(verdict, answers, schemas))
    for answer, said in zip(answers, verdicts, strict=True):
        if said not in ("valid", "hit max_tokens"):
            print(f"{said}: {answer.message or answer.text!r}")
    print(f"Of {len(answers)}: {dict(Counter(verdicts))}")
    return not {"INVALID", "FAILED"} & set(verdicts)


async def neighbours(session: aiohttp.ClientSession) -> None:
    """Run it first, while the server has met no constraint."""

    async def pace(*others: Json) -> tuple[float, float]:
        plain = ask(session, chat("Tell a story.", 200, ignore_eos=True))
        times = (await asyncio.gather(plain, *(ask(session, body) for body in others)))[0].arrivals
        return len(times) / (times[-1] - times[0]), max(b - a for a, b in pairwise(times))

    grid = chat("Make a grid of words.", 200, ignore_eos=True)
    await pace()
    print("| a plain stream beside | its pace | longest pause, s | and without, s |\n|---|---|---|---|")
    for name, others, instead in [
        ("the server's first schema", [chat("Go.", 1, guided_json=closed(ok=TEXT))], []),
        ("a schema that compiles until its time is up", [chat("Go.", 1, guided_json=ENDLESS)], []),
        ("nested arrays with bounds, and not a plain stream", [grid | {"guided_json": GRID}], [grid]),
    ]:
        (usual, usual_pause), (beside, pause) = await pace(*instead), await pace(*others)
        print(f"| {name} | {beside / usual:.2f}× | {pause:.2f} | {usual_pause:.2f} |")


async def throughput(session: aiohttp.ClientSession, rounds: int) -> None:
    async def timed(bodies: list[Json]) -> tuple[float, list[int]]:
        salted = [body | {"cache_salt": uuid.uuid4().hex} for body in bodies]
        started = time.perf_counter()
        lengths = [len(answer.tokens) for answer in await ask_all(session, salted, len(bodies))]
        return sum(lengths) / (time.perf_counter() - started), lengths

    print("\n| 32 clients | constrained, tokens/s | plain, tokens/s | ratio (range) |\n|---|---|---|---|")
    asked = [chat("Describe two pets in JSON.", 64, seed=seed) for seed in range(32)]
    for name, fields in TIMED.items():
        await timed([body | fields for body in asked])
        ours = []
        plain = []
        for _ in range(rounds):
            speed, lengths = await timed([body | fields for body in asked])
            ours.append(speed)
            alike = [b | {"max_tokens": n, "ignore_eos": True} for b, n in zip(asked, lengths, strict=True)]
            speed, plain_lengths = await timed(alike)
            if plain_lengths != lengths:
                sys.exit("the round is void, since its lengths differ")
            plain.append(speed)
        ratios = [a / b for a, b in zip(ours, plain, strict=True)]
        spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(ours):.0f} | {statistics.median(plain):.0f} | {spread} |")


async def problems(session: aiohttp.ClientSession, path: Path) -> bool:
    data = json.loads(await asyncio.to_thread(path.read_text))
    # Without limits, a small model seldom finishes.
    schema = json.loads(json.dumps(data["schema"]).replace('"string"', '"string", "maxLength": 30'))
    schema["properties"]["thoughts"]["maxItems"] = 2
    bodies = [chat(text, 256, guided_json=schema, seed=seed) for seed, text in enumerate(data["questions"])]
    answers = await ask_all(session, bodies, 8)
    passed = judge(answers, [schema] * len(answers))
    sample = random.Random(0).sample(range(len(bodies)), min(200, len(bodies)))
    for name, fields, clients in [("not streamed", {"stream": False}, 8), ("alone", {}, 1)]:
        again = await ask_all(session, [bodies[index] | fields for index in sample], clients)
        same = sum(answers[index] == answer for index, answer in zip(sample, again, strict=True))
        print(f"{same} of {len(sample)} are the same {name}")
        passed &= same == len(sample)
    return passed


async def schemas(session: aiohttp.ClientSession, path: Path) -> bool:
    listed = [json.loads(line)["schema"] for line in (await asyncio.to_thread(path.read_text)).splitlines()]
    bodies = [chat("Give a short example in JSON.", 256, guided_json=schema) for schema in listed]
    return judge(await ask_all(session, bodies, 32), listed)


async def run(url: str, arguments: argparse.Namespace) -> bool:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(600)) as session:
        if arguments.speed:
            await neighbours(session)
            await throughput(session, arguments.rounds)
        passed = not arguments.schemas or await schemas(session, arguments.schemas)
        return (not arguments.problems or await problems(session, arguments.problems)) and passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speed", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--problems", type=Path, help="JSON with `questions`, and a `schema` that has `thoughts`."
    )
    parser.add_argument("--schemas", type=Path, help="Lines of JSON, each with a `schema`.")
    parser.add_argument("flags", nargs="*", help="Flags for seriatim serve, after --.")
    arguments = parser.parse_args()
    with server(arguments.model, arguments.flags) as (url, _):
        return 0 if asyncio.run(run(url, arguments)) else 1


if __name__ == "__main__":
    sys.exit(main())
