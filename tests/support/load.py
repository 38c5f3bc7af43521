"""Mixed streams, sent over and over while a test does harm, and compared with their undisturbed runs."""

import asyncio
import functools
import threading
from collections import Counter

import httpx

from tests.support.client import collected, route_of
from tests.support.grammars import closed
from tests.support.in_process import InProcess
from tests.support.on_ray import wait_until
from tests.system import matrix

LIMITS = {"max_model_len": 640}
_LONG = {"max_tokens": 300, "ignore_eos": True}
_NOTE = {"name": "note", "parameters": closed(text={"type": "string", "minLength": 250, "maxLength": 260})}
MIXED = {
    "choices": matrix.REQUESTS["seeded chat"] | _LONG | {"n": 3, "stop": "e a", "frequency_penalty": 0.5},
    "long output": matrix.REQUESTS["long output"] | _LONG,
    "regex": matrix.REQUESTS["regex"] | _LONG | {"structured_outputs": {"regex": "([a-f]{3},){70}"}, "n": 2},
    "long call": matrix.REQUESTS["required call"]
    | {"tools": [{"type": "function", "function": _NOTE | {"strict": True}}], "max_tokens": 150},
    **{
        name: matrix.REQUESTS[name]
        for name in ("schema", "scored choices", "response", "tokens in, tokens out")
    },
}


@functools.cache
def undisturbed(model):
    return matrix.alone(InProcess(model, **LIMITS, **matrix.PLAIN), MIXED)


class Load:
    """One client for each request. `outcomes` counts how streams ended: whole, different, cut or an error."""

    def __init__(self, client, expected, requests=MIXED, warm=True):
        self._client = client
        self._expected = expected
        self._requests = requests
        self.outcomes = Counter()
        self._is_over = False
        self._warm = warm
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self.outcomes.total() > 1 or not self._warm, "the load is running")
        return self

    def finish(self):
        """Send no more."""
        self._is_over = True

    def __exit__(self, *error):
        self.finish()
        self._thread.join(200)
        assert not self._thread.is_alive()

    async def _run(self):
        async with self._client.session() as session:
            await asyncio.gather(*(self._repeat(session, name) for name in self._requests))

    async def _repeat(self, session, name):
        while not self._is_over:
            if outcome := await self._stream(session, name):
                self.outcomes[outcome] += 1

    async def _stream(self, session, name):
        body = self._requests[name] | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            response = await session.post(route_of(body), json=body)
            return "whole" if matrix.essence(collected(response)) == self._expected[name] else "different"
        except httpx.TransportError:
            return "cut"
        except Exception as error:
            await asyncio.sleep(0.2)
            return f"{name}: {error!r}"[:300]
