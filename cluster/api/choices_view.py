"""What chat and completions share: a reply's events, shown as a stream of choices or collected."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing

from seriatim.cluster.api.fields import StreamOptions
from seriatim.cluster.api.view import Events, Json, View
from seriatim.cluster.text.pipeline import Delta, join


class ChoicesView(View, ABC):
    """An endpoint says only how to write a list of events."""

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
                    self._count(delta)
        # Logprobs can take seconds to write out, and other streams must keep flowing.
        body = await asyncio.to_thread(self._body, list(map(join, by_choice)), False)
        return {**self._envelope(), **body, "usage": self._usage()}

    async def stream(self, events: Events) -> AsyncGenerator[list[Json], None]:
        """One chunk an event, so a choice's chunks do not depend on how its tokens were grouped."""
        options = self._fields.stream_options or StreamOptions()
        if self._model.settings.enable_force_include_usage:
            options = StreamOptions(include_usage=True, continuous_usage_stats=True)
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
        envelope, chunks = self._envelope(), []
        for delta in deltas:
            self._count(delta)
            if self._shows(delta):
                chunks.append(envelope | self._chunk(delta, options))
        return chunks

    def _chunk(self, delta: Delta, options: StreamOptions) -> Json:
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

    def _only_prompt_fields(self, deltas: list[Delta]) -> Json:
        """The same for a reply to one prompt, which says it once, with its first choice."""
        return self._prompt_fields(deltas[0]) if deltas and deltas[0].choice == 0 else {}

    def _envelope(self) -> Json:
        return {
            "id": self.reply.request.request_id,
            "created": self._created,
            "model": self._model.names[0],
            "system_fingerprint": self._fingerprint(),
            "seed": self._choices[0].params.seed,
        }

    def _usage(self) -> Json:
        """Each prompt counts once, whatever n is."""
        firsts = slice(None, None, self._fields.n)
        counts = _counts(sum(len(choice.prompt) for choice in self._choices[firsts]), sum(self._num_tokens))
        if self._model.dialect.reasoning and self.is_dialogue:
            counts["completion_tokens_details"] = {"reasoning_tokens": self._num_reasoning_tokens}
        return {
            **counts,
            "prompt_tokens_details": {"cached_tokens": sum(self.reply.num_cached_tokens[firsts])},
        }


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
