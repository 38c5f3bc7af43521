"""Asking the server under test, with only the fields that OpenAI's API has."""

import asyncio
import json
import re
import time
from collections.abc import Callable

import aiohttp

from seriatim.cluster.cli.target import Target, TargetError
from seriatim.cluster.cli.verify.answer import Answer, Json

_REFUSALS = (400, 404, 405, 422, 429, 501)
_RETRY_429_S = 60  # For which a request that is told 429 is sent again.
_MAX_REPLY_BYTES = 64 << 20
_LINE_END = re.compile(rb"\r\n|\r|\n")


class Refused(TargetError):
    """The server does not take such a request. That is no broken promise."""


class Server:
    """The client of the server under test."""

    def __init__(self, target: Target, session: aiohttp.ClientSession, on_answer: Callable[[], None]) -> None:
        self._target = target
        self._session = session
        self._on_answer = on_answer
        self.model = ""
        self.context = 2048
        self.fingerprints: set[str] = set()
        # By the key that holds a prompt, for each route that works: the fields that every request gets.
        self.routes: dict[str, Json] = {}

    async def connect(self, wait_s: float, with_logprobs: bool) -> None:
        """Find out what it serves, once it does."""
        deadline = time.monotonic() + wait_s
        while True:
            try:
                return await self._probe(with_logprobs)
            except TargetError as error:
                if time.monotonic() >= deadline or "API key" in str(error):
                    raise
            await asyncio.sleep(min(2, wait_s))

    async def _probe(self, with_logprobs: bool) -> None:
        card = await self._target.model_card(self._session)
        self.model = card["id"]
        refusals = []
        if isinstance(limit := card.get("max_model_len"), int) and limit > 0:
            self.context = limit
        for key, logprobs in (("messages", True), ("prompt", 1)):
            for fields in [{"logprobs": logprobs}, {}] if with_logprobs else [{}]:
                try:
                    answer = await self.ask({**_prompt(key, "Hello."), "max_tokens": 1, **fields})
                except Refused as refusal:
                    refusals.append(refusal)
                else:
                    # Seriatim names the date that its template saw. Tomorrow's would be another prompt.
                    self.routes[key] = fields | (
                        {"template_date": answer.template_date} if answer.template_date else {}
                    )
                    break
        if not self.routes:
            raise TargetError(f"it answers neither chat nor completions: {refusals[0]}")

    def body(self, route: str, text: str, **fields: object) -> Json:
        """For that route, or for the other if that is the only one."""
        key = route if route in self.routes else next(iter(self.routes))
        return {
            **_prompt(key, text),
            "max_tokens": 24,
            "temperature": 0,
            "seed": 1,
            **self.routes[key],
            **fields,
        }

    async def ask(self, body: Json, stream: bool = False) -> Answer:
        try:
            answer = _read(await self._post({**body, "model": self.model, "stream": stream}), stream)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TargetError(f"no whole reply came: {str(error) or 'the time ran out'}") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise TargetError(f"a reply is malformed: {error!s:.200}") from None
        answer.check_whole(body.get("n", 1))
        self.fingerprints |= {answer.fingerprint} if answer.fingerprint else set()
        self._on_answer()
        return answer

    async def _post(self, body: Json) -> bytes:
        url = self._target.route("chat/completions" if "messages" in body else "completions")
        deadline = time.monotonic() + min(_RETRY_429_S, self._target.timeout_s)
        while True:
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                data = bytearray()
                async for part in response.content.iter_any():
                    data += part
                    if len(data) > _MAX_REPLY_BYTES:
                        raise TargetError(f"a reply is over {_MAX_REPLY_BYTES >> 20} MiB")
            if response.status != 429 or time.monotonic() > deadline:
                break
            wait = response.headers.get("Retry-After", "")
            await asyncio.sleep(min(10, max(0.1, float(wait) if wait.isdecimal() else 1)))
        if response.status == 401:
            raise TargetError("the API key is missing or wrong; see --api-key")
        if response.status != 200:
            kind = Refused if response.status in _REFUSALS else TargetError
            raise kind(f"HTTP {response.status}: {_message(bytes(data))!r:.200}")
        return bytes(data)


def _prompt(key: str, text: str) -> Json:
    return {key: [{"role": "user", "content": text}] if key == "messages" else text}


def _message(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return data.decode(errors="replace")


def _read(data: bytes, is_stream: bool) -> Answer:
    answer = Answer()
    if not is_stream:
        answer.take(json.loads(data.decode()))
        return answer
    events = [line[5:].strip() for line in _LINE_END.split(data) if line.startswith(b"data:")]
    for event in events:
        if event != b"[DONE]":
            answer.take(json.loads(event.decode()))
    if events[-1:] != [b"[DONE]"] or b"[DONE]" in events[:-1]:
        raise TargetError("the stream did not end in one [DONE]")
    return answer
