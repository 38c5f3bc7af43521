"""What the generating endpoints share: a reply's events, shown as a stream or collected."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar

from seriatim.cluster.api.constraints import read_constraint
from seriatim.cluster.api.fields import GenerationRequest, StreamOptions
from seriatim.cluster.api.logprobs import LogprobFormats
from seriatim.cluster.api.sampling import text_options
from seriatim.cluster.api.served_model import ServedModel
from seriatim.cluster.engine.request import Choice, EngineRequest
from seriatim.cluster.errors import bad_field
from seriatim.cluster.text.pipeline import Delta, join
from seriatim.cluster.text.reply import Reply

Json = dict[str, Any]
Events = AsyncGenerator[list[Delta], None]


class View(ABC):
    """One validated request, ready to run. An endpoint says only how to write a list of events."""

    id_prefix: ClassVar[str]

    def __init__(self, model: ServedModel, request: GenerationRequest, choices: tuple[Choice, ...]) -> None:
        if request.stream_options is not None and not request.stream:
            raise bad_field("stream_options", "is only allowed when stream is true")
        self.constraint = constraint = read_constraint(model, request)
        if constraint is not None:
            choices = tuple(replace(c, params=replace(c.params, grammar=constraint.key)) for c in choices)
        self._model, self._fields, self._choices = model, request, choices
        self._formats = LogprobFormats(model.vocabulary, request.return_tokens_as_token_ids)
        self.streamed, self._created = request.stream, int(time.time())
        self._num_tokens = [0] * len(choices)
        engine_request = EngineRequest(f"{self.id_prefix}-{uuid.uuid4().hex}", choices, request.cache_salt)
        options = text_options(request, constraint.param if constraint else None)
        self.reply = Reply(engine_request, model.vocabulary, options)

    @abstractmethod
    def _body(self, deltas: list[Delta], streamed: bool) -> Json:
        """The endpoint's own fields, for a chunk's one event or for every choice joined."""

    def _shows(self, delta: Delta) -> bool:
        return True

    async def whole(self, events: Events) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in self._choices]
        async with aclosing(events):
            async for deltas in events:
                for delta in deltas:
                    by_choice[delta.choice].append(delta)
                    self._num_tokens[delta.choice] += len(delta.tokens)
        # Logprobs can take seconds to write out, and other streams must keep flowing.
        body = await asyncio.to_thread(self._body, list(map(join, by_choice)), False)
        return {**self._envelope(), **body, "usage": self._usage()}

    async def stream(self, events: Events) -> AsyncGenerator[list[Json], None]:
        """One chunk an event, so a choice's chunks do not depend on how its tokens were grouped."""
        options = self._fields.stream_options or StreamOptions()
        async with aclosing(events):
            async for deltas in events:
                if any(delta.prompt for delta in deltas):
                    chunks = await asyncio.to_thread(self._chunks, deltas, options)
                else:
                    chunks = self._chunks(deltas, options)
                if chunks:
                    yield chunks
        if options.include_usage:
            yield [{**self._envelope(), **self._body([], True), "usage": self._usage()}]

    def _chunks(self, deltas: list[Delta], options: StreamOptions) -> list[Json]:
        envelope = self._envelope()
        return [envelope | self._chunk(delta, options) for delta in deltas if self._shows(delta)]

    def _chunk(self, delta: Delta, options: StreamOptions) -> Json:
        self._num_tokens[delta.choice] += len(delta.tokens)
        chunk = self._body([delta], True)
        if options.include_usage:
            so_far = _counts(len(self._choices[delta.choice].prompt), self._num_tokens[delta.choice])
            chunk["usage"] = so_far if options.continuous_usage_stats else None
        return chunk

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.choice,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._fields.return_token_ids:
            choice["token_ids"] = [token.record.token_id for token in delta.tokens]
        return choice

    def _prompt_fields(self, delta: Delta) -> Json:
        """What a choice's opening event tells of its prompt."""
        fields: Json = {}
        if delta.prompt is not None and self._fields.return_token_ids:
            fields["prompt_token_ids"] = list(self._choices[delta.choice].prompt)
        if delta.prompt is not None and self._fields.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._formats.prompt(delta.prompt, self._fields.prompt_logprobs)
        return fields

    def _envelope(self) -> Json:
        return {
            "id": self.reply.request.request_id,
            "created": self._created,
            "model": self._model.names[0],
            "system_fingerprint": self._model.system_fingerprint(self.reply.fingerprint or ""),
            "seed": self._choices[0].params.seed,
        }

    def _usage(self) -> Json:
        """Each prompt counts once, whatever n is."""
        firsts = slice(None, None, self._fields.n)
        counts = _counts(sum(len(choice.prompt) for choice in self._choices[firsts]), sum(self._num_tokens))
        return {
            **counts,
            "prompt_tokens_details": {"cached_tokens": sum(self.reply.num_cached_tokens[firsts])},
        }


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
