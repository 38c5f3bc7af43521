"""Requests, the clients that send them, and what each should get."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace

from seriatim.cluster.api.common.event_ids import StreamCursor, context_for
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.cluster.protocol.state import Adapter
from seriatim.cluster.text.output_processor import OutputProcessor
from seriatim.cluster.text.pipeline import TextOptions
from seriatim.cluster.text.vocabulary import Vocabulary
from seriatim.workers.protocol.images import Grid, ImageFile, ImageSpan
from seriatim.workers.protocol.sampling_params import SamplingParams
from tests.simulator.model import IMAGE_TOKEN, VOCAB, require, solo

MAX_MODEL_LEN = 48
# Some tokens are parts of characters, and some span the stop strings.
VOCABULARY = Vocabulary(
    [
        b"a",
        b"b",
        b"ab",
        b" ",
        b"a b",
        b"\xe5",
        b"\xb1",
        b"\xb1a",
        b"\xe5\xb1",
        b"c",
        b"ba",
        b"\xc3\xa9",
        b"<>",
    ],
    frozenset({IMAGE_TOKEN}),
)
_STOPS = ["aba", "b a", "山", "cé", "bb"]


def random_request(draw, number, has_adapters=False):
    """Its seed is its number, by which the fake workers know it."""
    prompt = [draw.randrange(2)] * draw.randrange(12) + draw.choices(range(IMAGE_TOKEN), k=draw.randint(2, 6))
    spans = ()
    images = ()
    if draw.random() < 0.25:
        key = str(draw.randrange(3))
        start = draw.choice([0, 0, len(prompt) // 2])
        grid = Grid(1, 3)
        prompt[start:start] = [IMAGE_TOKEN] * 3
        spans = (ImageSpan(key, start, start + 3, grid),)
        images = (ImageFile(key, b"", {}, grid, "image"),)
    grammar = SimpleNamespace(key=draw.choice("xy"), loaded_bytes=1) if draw.random() < 0.2 else None
    scored = draw.choice([None, None, None, 0])
    params = SamplingParams(
        draw.randint(scored is None, draw.choice([6, 24])),
        seed=number,
        stop_token_ids=frozenset(draw.sample(range(VOCAB), draw.randrange(2))),
        prompt_logprobs=scored,
        grammar=grammar and grammar.key,
    )
    first = Choice(tuple(prompt), params, images=spans)
    other = replace(first, params=replace(params, prompt_logprobs=None), scored_by=scored)
    choices = (first, *(replace(other, noise=noise) for noise in range(1, draw.choice([1, 1, 2, 3]))))
    salt = draw.choice([None, None, "salt"])
    priority = draw.choice([0, 0, 0, -1, 1])
    return EngineRequest(
        f"request {number}",
        choices,
        salt,
        grammar=grammar,
        images=images,
        priority=priority,
        tenant="aab"[number % 3],
        adapter=Adapter("", "", str(key), None) if has_adapters and (key := draw.randrange(5)) else None,
    )


class _Reply(OutputProcessor):
    """It notes which weights each record is said to come from, and where a pause ended a choice."""

    def __init__(self, request, options):
        super().__init__(request, VOCABULARY, options)
        self.weights = [{} for _ in request.choices]
        self.aborted = {}

    def feed(self, chunk):
        for position, record in enumerate(chunk.records, chunk.start):
            self.weights[chunk.choice][position] = int(chunk.fingerprint)
            if record.failure == "aborted":
                self.aborted[chunk.choice] = position, record
        return super().feed(chunk)


class Client:
    def __init__(self, world, ingress, request):
        draw = world.draw
        self.world = world
        self.ingress = ingress
        self.request = request
        self._options = TextOptions(tuple(draw.sample(_STOPS, draw.randrange(3))), draw.random() < 0.5)
        self._reply = _Reply(request, self._options)
        self._events = [[] for _ in request.choices]
        self.error = None
        self.has_left = False
        self._last_id = None
        self.task = ingress.process.start(self._read(draw.random() * 0.6, draw.choice([0, 0, 0, 0.2])))

    @property
    def is_done(self):
        return self.task.done() or self.ingress.process.is_dead

    async def _read(self, start_s, pause_s):
        await asyncio.sleep(start_s)
        cursor = StreamCursor(context_for("", self._last_id), b"digest", len(self._events))
        cursor.begin("")
        try:
            async with aclosing(self.ingress.client.events(self._reply)) as batches:
                async for batch in batches:
                    for event in batch:
                        if event_id := cursor.advance(event.choice, event.finish_reason is not None):
                            self._events[event.choice].append(event)
                            self._last_id = event_id
                    if pause_s:
                        await asyncio.sleep(pause_s)
        except RequestError as error:
            self.error = error
        self.world.note(f"{self.request.request_id} ends: {self.error or 'whole'}")

    def reconnect(self, ingress):
        """Its connection is cut, and it sends the same request there with the id of its last event."""
        if self.task.done() or self.has_left or self.world.trainer:
            return
        self.task.cancel()
        self.ingress = ingress
        self.request = replace(self.request, request_id=f"{self.request.request_id}, resumed")
        fingerprint = self._reply.fingerprint
        self._reply = _Reply(self.request, self._options)
        self._reply.fingerprint = fingerprint
        self.task = ingress.process.start(self._read(0, 0))
        self.world.counts["reconnected"] += self._last_id is not None

    def leave(self):
        self.has_left = True
        self.task.cancel()

    def check(self):
        """Whatever arrived is its solo run or a start of it, and only an error or a parting cuts it short."""
        name = self.request.request_id
        is_lost = self.has_left or self.ingress.process.is_dead
        if self.task.done() and not self.task.cancelled():
            self.task.result()
        for index, (got, expected) in enumerate(zip(self._events, self._solo(), strict=True)):
            require(got == expected[: len(got)], f"choice {index} of {name} differs from its solo run")
            if not (is_lost or self.error):
                endings = [event.finish_reason is not None for event in got]
                require(got == expected and sum(endings) == 1, f"choice {index} of {name} did not end once")
            self._check_stretches(index)
            cached = self._reply.num_cached_tokens[index]
            require(cached < len(self.request.choices[index].prompt), f"{name} has {cached} cached tokens")

    def _check_stretches(self, index):
        first = self.request.choices[index].num_prompt_records
        for position, weights in self._reply.weights[index].items() if not self.error else ():
            told = [each for each in self._reply.stretches[index] if each.start + first <= position]
            require(not told or int(told[-1].fingerprint) == weights, "a token is put down to other weights")
        self.world.counts["mixed"] += self._reply.is_mixed

    def _solo(self):
        reply = OutputProcessor(self.request, VOCABULARY, self._options)
        windows = self.world.config.spec.table_windows
        events = reply.start()
        for index, choice in enumerate(self.request.choices):
            if choice.needs_model:
                weights = [*self._reply.weights[index].values()] or [int(self._reply.fingerprint or 0)]
                records = solo(choice, windows, weights, int(self.request.adapter_key or 0))
                if index in self._reply.aborted:
                    position, last = self._reply.aborted[index]
                    records[position:] = [last]
                events += reply.feed(Chunk("", 0, index, 0, tuple(records)))
        return [[event for event in events if event.choice == i] for i in range(len(self.request.choices))]
