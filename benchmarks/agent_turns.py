"""The first token of each turn of an agent's conversation, which grows by a call and its result a turn.

The target is that the last turn's takes at most twice the second's. Each turn computes as many new tokens, so
the difference is their attention to a longer history, and the ingress's reading of it.

python benchmarks/agent_turns.py [--model MODEL] [--turns N] [--tokens N] [--system-tokens N] [-- FLAGS]
"""

import argparse
import json
import random
import statistics
import sys
import time
from typing import Any, NamedTuple

import httpx

from serving import SMOLLM2, server, wait_until_quiet

_WORDS = "the file line test value error name list open read time code path class change result".split()  # noqa: SIM905
_TOOL = {
    "name": "read_file",
    "description": "Read a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
}
_PARSER = ["--tool-call-parser", "hermes"]  # SmolLM2 has no format of its own.
_COUNTS = 5
_draw = random.Random()


class Turn(NamedTuple):
    """What one turn's prompt held, and what it took."""

    prompt_tokens: int
    new_tokens: int
    first_token_s: float
    reading_s: float  # A request that only renders the prompt and tokenises it.


def _words(count: int) -> str:
    """Each is one token in common vocabularies."""
    return " ".join(_draw.choices(_WORDS, k=max(1, count)))


def _exchange(number: int, num_words: int) -> list[dict[str, Any]]:
    function = {"name": _TOOL["name"], "arguments": json.dumps({"path": f"{number:02}.py"})}
    return [
        {"role": "assistant", "tool_calls": [{"id": f"call_{number:02}", "function": function}]},
        {"role": "tool", "tool_call_id": f"call_{number:02}", "content": _words(num_words)},
    ]


def _prompt(messages: list[dict[str, Any]]) -> dict[str, Any]:
    return {"messages": messages, "tools": [{"type": "function", "function": _TOOL}]}


def _count(client: httpx.Client, messages: list[dict[str, Any]]) -> tuple[int, float]:
    started = time.perf_counter()
    response = client.post("/tokenize", json=_prompt(messages)).raise_for_status()
    seconds = time.perf_counter() - started
    return response.json()["count"], seconds


def _turn(client: httpx.Client, messages: list[dict[str, Any]]) -> Turn:
    body = {**_prompt(messages), "max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.raise_for_status().iter_lines()
        chunks = [(time.perf_counter(), json.loads(line[6:])) for line in lines if line.startswith("data: {")]
    usage = chunks[-1][1]["usage"]
    new_tokens = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    reading_s = min(_count(client, messages)[1] for _ in range(_COUNTS))
    return Turn(usage["prompt_tokens"], new_tokens, chunks[0][0] - started, reading_s)


def _converse(client: httpx.Client, num_turns: int, num_tokens: int, system_tokens: int) -> list[Turn]:
    messages = [{"role": "system", "content": _words(system_tokens)}, {"role": "user", "content": "Fix it."}]
    opening = _count(client, messages)[0]
    framing = _count(client, messages + _exchange(0, 1))[0] - opening - 1
    if (num_words := (num_tokens - opening) // (num_turns - 1) - framing) < 1:
        sys.exit("--tokens leaves no room for so many turns")
    turns = [_turn(client, messages)]
    for number in range(1, num_turns):
        messages += _exchange(number, num_words)
        turns.append(_turn(client, messages))
    if max(turn.new_tokens for turn in turns[1:]) > 2 * (num_words + framing):
        sys.exit("the run is void, since a turn missed the prefix cache")
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=8000, help="in the last turn's prompt")
    parser.add_argument("--system-tokens", type=int, default=4000, help="of those, the agent's instructions")
    parser.add_argument("flags", nargs="*", help="for the server")
    arguments = parser.parse_args()
    flags = [*(_PARSER if arguments.model == SMOLLM2 else []), *arguments.flags]
    with (
        server(arguments.model, flags) as (url, process),
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
    ):
        wait_until_quiet(process)
        turns = _converse(client, max(3, arguments.turns), arguments.tokens, arguments.system_tokens)
    print("| Turn | Prompt | Not cached | First token, ms | Reading the prompt, ms |\n|---|---|---|---|---|")
    for number in sorted({1, 2, len(turns) // 2, len(turns)}):
        total, new, first_token_s, reading_s = turns[number - 1]
        print(f"| {number} | {total:,} | {new:,} | {1000 * first_token_s:,.0f} | {1000 * reading_s:.1f} |")
    seconds = [turn.first_token_s for turn in turns]
    steadier = statistics.median(seconds[-3:]) / statistics.median(seconds[1:4])
    print(f"\nLast against second: {seconds[-1] / seconds[1]:.2f}×. By medians of three: {steadier:.2f}×")


if __name__ == "__main__":
    main()
