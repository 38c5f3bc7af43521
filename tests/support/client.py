"""One small client for a real server and for the same routes in this process."""

import asyncio
import copy
import json
import re

import httpx

from tests.support.comments import without_comments
from tests.support.responses import RESPONSES, events_in, final_of
from tests.support.strict_json import strict_json

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GENERATE = "/inference/v1/generate"


def route_of(body):
    if "token_ids" in body:
        return GENERATE
    return CHAT if "messages" in body else RESPONSES if "input" in body else COMPLETIONS


def user(text):
    return [{"role": "user", "content": text}]


def events_of(response):
    """A stream's chunks, having checked its framing."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = without_comments(response.text).split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(re.fullmatch(r"(?:id: \S+\n)?data: (.*)", event)[1]) for event in events]


def collect(chunks):
    """What a client makes of a stream, in the shape of a whole reply."""
    reply = {}
    choices = {}
    for chunk in chunks:
        assert "error" not in chunk, chunk
        reply.update({key: value for key, value in chunk.items() if value is not None})
        for part in chunk["choices"]:
            choice = choices.setdefault(part["index"], {})
            assert choice.get("finish_reason") is None, "a chunk came after the finish"
            _merge(choice, {"message" if key == "delta" else key: value for key, value in part.items()})
    for message in (
        choice["message"] for choice in choices.values() if "tool_calls" in choice.get("message", ())
    ):
        calls = {}
        for part in message["tool_calls"]:
            _merge(
                calls.setdefault(part["index"], {}),
                {key: each for key, each in part.items() if key != "index"},
            )
        assert list(calls) == list(range(len(calls)))
        message["tool_calls"], message["content"] = list(calls.values()), message["content"] or None
    if "object" in reply:
        reply["object"] = reply["object"].removesuffix(".chunk")
    else:
        reply.setdefault("prompt_logprobs", None)
    return {**reply, "choices": [choices[index] for index in sorted(choices)]}


def _merge(total, part):
    for key, value in part.items():
        if total.get(key) is None:
            total[key] = copy.deepcopy(value)
        elif isinstance(value, dict):
            _merge(total[key], value)
        elif isinstance(value, str | list):
            total[key] = total[key] + value


def collected(response):
    is_chunks = not response.url.path.endswith(RESPONSES)
    return collect(events_of(response)) if is_chunks else final_of(events_in(response))


def text_of(reply, index=0):
    choice = reply["choices"][index]
    return choice["message"]["content"] if "message" in choice else choice["text"]


class Client:
    headers = None

    def __init__(self, url="http://in-process", app=None):
        self.url = url
        self._app = app

    def session(self):
        transport = httpx.ASGITransport(self._app) if self._app else None
        limits = httpx.Limits(max_connections=None)
        return httpx.AsyncClient(
            base_url=self.url,
            headers=self.headers,
            transport=transport,
            timeout=120,
            limits=limits,
            trust_env=False,
            verify=False,
        )

    def request(self, method, path, **options):
        async def send():
            async with self.session() as session:
                return await session.request(method, path, **options)

        return asyncio.run(send())

    def get(self, path):
        return self.request("GET", path)

    def post(self, body, path=None):
        return self.request("POST", path or route_of(body), content=json.dumps(body))

    def render(self, body):
        response = self.post(body, route_of(body) + "/render")
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, body, path=None):
        response = self.post(body, path)
        assert response.status_code == 400, response.text
        return response.json()["error"]

    def ask(self, body, stream=False):
        return self.ask_together([body], stream)[0]

    def ask_together(self, bodies, stream=False):
        """Send them all at once. Streams come back collected."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

        async def send_all():
            async with self.session() as session:
                return await asyncio.gather(
                    *(session.post(route_of(b), json={**b, **streaming}) for b in bodies)
                )

        responses = asyncio.run(send_all())
        for response in responses:
            assert response.status_code == 200, response.text
        return [collected(r) if stream else strict_json(r.text) for r in responses]
