"""An OpenAI-compatible server that shares no code with ours, keeps the promise, and breaks it on demand."""

import asyncio
import codecs
import contextlib
import json
import random
import threading

from aiohttp import web

from seriatim.cluster.runtime.ports import free_port

WORDS = [b" tide", b" gull", b" rope", b" lamp", b" salt", b" oar", b" fog", b" bell", b" keel", b"."]


class FaultyServer:
    def __init__(self, *faults, weights=0):
        self._faults = faults
        self._weights = weights
        self._seen = set()
        self._open = []
        self.bodies = []

    def _tokens(self, body, index, is_warm, neighbour):
        """Each one's bytes and logprob."""
        prompt = body.get("prompt") or body["messages"][0]["content"]
        sampled = body.get("temperature", 1) > 0
        noise = (
            (body.get("seed"), index * ("choices share their noise" not in self._faults)) if sampled else 0
        )
        draw = random.Random(repr((self._weights, prompt, noise)))
        pieces = [draw.choice(WORDS) for _ in range(body["max_tokens"])]
        if "a sure start" in self._faults:
            pieces[:30] = WORDS[:1] * len(pieces[:30])
        if "response_format" in body:
            is_swapped = (
                neighbour and "response_format" in neighbour and "masks go to a neighbour" in self._faults
            )
            fields = (neighbour if is_swapped else body)["response_format"]["json_schema"]["schema"][
                "properties"
            ]
            value = {name: draw.choice(field.get("enum", [True, False])) for name, field in fields.items()}
            data = json.dumps(value, ensure_ascii=False).encode()
            pieces = [data[at : at + 3] for at in range(0, len(data), 3)][: body["max_tokens"]]
            if neighbour and "JSON loses its end under load" in self._faults:
                pieces.pop()
        elif len(pieces) > 5:
            if is_warm and "the cache changes a token" in self._faults:
                pieces[5] = b" wreck"
            if neighbour and body["stream"] and "chunks swap under load" in self._faults:
                pieces[1:5] = pieces[4:0:-1]
        drift = 1e-7 * bool(
            neighbour and "load moves logprobs" in self._faults and "response_format" not in body
        )
        return [(piece, -len(piece) / 7 - drift) for piece in pieces]

    def _steps(self, body, tokens):
        """Each token's text, name and logprob, and the finish_reason."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        is_naive = body["stream"] and "characters are decoded token by token" in self._faults
        texts = [piece.decode(errors="replace") if is_naive else decoder.decode(piece) for piece, _ in tokens]
        whole = "".join(texts)
        finish = "length" if len(tokens) == body["max_tokens"] else "stop"
        end = len(whole)
        for stop in body.get("stop", ()):
            if stop in whole and "a stop across tokens is missed" not in self._faults:
                end = whole.find(stop) + 2 * (body["stream"] and "a stop's start leaks" in self._faults)
                finish = "stop"
            elif whole.endswith(stop[:3]) and "held text is never flushed" in self._faults:
                end -= 3
        steps = []
        for text, (piece, logprob) in zip(texts, tokens, strict=True):
            steps.append((text[: max(0, end)], piece.decode(errors="backslashreplace"), logprob))
            end -= len(text)
        return steps, finish

    def _choice(self, body, index, steps, finish):
        text = "".join(s[0] for s in steps)
        names = [s[1] for s in steps]
        values = [s[2] for s in steps]
        if "prompt" in body:
            said = {"text": text, "logprobs": {"tokens": names, "token_logprobs": values}}
        else:
            content = [{"token": name, "logprob": value} for name, value in zip(names, values, strict=True)]
            said = {
                "delta" if body["stream"] else "message": {"content": text},
                "logprobs": {"content": content},
            }
        return {"index": index, "finish_reason": finish, **said} | (
            {} if "logprobs" in body else {"logprobs": None}
        )

    def _refusal(self, request, body):
        if "a key" in self._faults and request.headers.get("Authorization") != "Bearer sesame":
            return web.json_response({"error": {"message": "who?"}}, status=401)
        if "few features" in self._faults and body.keys() & {"prompt", "logprobs", "response_format", "n"}:
            return web.json_response({"error": {"message": "not here\x1b[2J"}}, status=400)
        if "no logprobs" in self._faults and "logprobs" in body:
            return web.Response(status=400)
        if "short requests only" in self._faults and body.get("max_tokens", 1) not in (1, 24):
            return web.Response(status=400)
        if "a short queue" in self._faults and len(self._open) > 3:
            return web.Response(status=429, headers={"Retry-After": "0"})
        return None

    async def _answer(self, request):
        self.bodies.append(body := await request.json())
        if (refusal := self._refusal(request, body)) is not None:
            return refusal
        self._open.append(body)
        await asyncio.sleep(
            0.05 if any("load" in each or "neighbour" in each for each in self._faults) else 0.001
        )
        neighbour = next((each for each in self._open if each is not body), None)
        await asyncio.sleep(0.05 if neighbour else 0)  # So that the last of a crowd still has one.
        self._open = [each for each in self._open if each is not body]
        if neighbour and "it fails under load" in self._faults:
            return web.Response(status=500, text="<h1>Oh</h1>")
        is_warm = (prompt := repr(body.get("prompt") or body["messages"])) in self._seen
        self._seen.add(prompt)
        indices = range(body.get("n", 1))[: 3 if "a choice is lost" in self._faults else None]
        choices = [(i, *self._steps(body, self._tokens(body, i, is_warm, neighbour))) for i in indices]
        if not body["stream"]:
            return web.json_response({"choices": [self._choice(body, *each) for each in choices]})
        return web.Response(body=self._events(body, choices), content_type="text/event-stream")

    def _events(self, body, choices):
        chunks = []
        for index, steps, finish in choices:
            steps = steps[:-1] if "a stream drops its last token" in self._faults else steps
            own = [self._choice(body, index, [step], None) for step in steps] + [
                self._choice(body, index, [], finish)
            ]
            chunks += own[-1:] + own[:-1] if "the finish comes early" in self._faults else own
        events = [json.dumps({"choices": [chunk]}) for chunk in chunks] + ["[DONE]"] * (
            "no [DONE]" not in self._faults
        )
        events[0] = events[0][: -9 if "a chunk is cut" in self._faults else None]
        return "".join(f": ping\r\ndata: {event}\r\n\r\n" for event in events).encode()

    async def _models(self, request):
        refusal = self._refusal(request, {})
        return web.json_response({"data": [{"id": "mock"}]}) if refusal is None else refusal

    @contextlib.contextmanager
    def serving(self):
        app = web.Application()
        loop = asyncio.new_event_loop()
        port = free_port()
        routes = [web.post(f"/v1/{path}", self._answer) for path in ("chat/completions", "completions")]
        app.add_routes([*routes, web.get("/v1/models", self._models)])
        loop.run_until_complete((runner := web.AppRunner(app)).setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port).start())
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(runner.cleanup())
            loop.close()
