"""Streaming completions from a server, with a fixed number of clients, and timing them."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson

from seriatim.cluster.cli.target import Target, TargetError


@dataclass
class Timing:
    """One request. Times are in seconds, on one clock."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # Of each chunk that holds a choice.
    ended: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


async def run_load(
    target: Target,
    prompts: Sequence[list[int]],
    clients: int,
    output_tokens: int,
    temperature: float = 0.0,
    on_done: Callable[[int], None] = lambda count: None,
) -> list[Timing]:
    async with target.session() as session:
        body = {
            "model": target.model or (await target.model_card(session))["id"],
            "max_tokens": output_tokens,
            "temperature": temperature,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        timings: list[Timing] = []
        remaining = iter(prompts)

        async def client() -> None:
            for prompt in remaining:
                timings.append(
                    await _time_request(session, target.route("completions"), {**body, "prompt": prompt})
                )
                on_done(len(timings))

        await asyncio.gather(*(client() for _ in range(clients)))
        return timings


async def _time_request(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    timing = Timing(sent=time.perf_counter(), input_tokens=len(body["prompt"]))
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                raise TargetError(f"HTTP {response.status}: {(await response.text())[:300]}")
            await _read_stream(response, timing)
    except (TargetError, aiohttp.ClientError, TimeoutError, ValueError) as error:
        timing.error = str(error) or type(error).__name__
    timing.ended = time.perf_counter()
    return timing


async def _read_stream(response: aiohttp.ClientResponse, timing: Timing) -> None:
    finished = False
    usage = None
    rest = b""
    async for received in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            chunk = orjson.loads(data)
            if "error" in chunk:
                raise TargetError(f"error in the stream: {chunk['error']}")
            if chunk.get("choices"):
                timing.arrivals.append(now)
                finished = finished or chunk["choices"][0].get("finish_reason") is not None
            usage = chunk.get("usage") or usage
    if not finished:
        raise TargetError("the stream ended with no finish_reason")
    if usage is None:
        raise TargetError("the stream held no usage, so its tokens cannot be counted")
    timing.input_tokens = usage["prompt_tokens"]
    timing.output_tokens = usage["completion_tokens"]
    timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
