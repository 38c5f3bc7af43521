"""The base handler of chat, completions and generate, whose replies are lists of choices."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

import orjson

from seriatim.cluster.api.common.event_ids import Event
from seriatim.cluster.api.common.handler import Handler, logprob_bytes
from seriatim.cluster.api.common.logprobs import routed_experts
from seriatim.cluster.api.common.reply_memory import TOKEN_BYTES
from seriatim.cluster.api.inputs.fields import StreamOptions
from seriatim.cluster.api.inputs.sampling import top_count
from seriatim.cluster.protocol.json_text import Json, JsonArray, dumps
from seriatim.cluster.protocol.state import FIRST_VERSION
from seriatim.cluster.text.pipeline import Delta, Events, join

Arrays = dict[str, JsonArray]
_T = TypeVar("_T")
_EVENTS_KEPT = 32  # Of a choice that is being collected, before they are written out.
_MANY_EVENTS = 256


class Written(NamedTuple):
    """Some of a choice's events as one, with all that is listed by token written as JSON."""

    delta: Delta
    arrays: Arrays


def joined(parts: Iterable[Arrays]) -> Arrays:
    total: Arrays = {}
    for part in parts:
        for name, array in part.items():
            total.setdefault(name, JsonArray()).extend(array)
    return total


class ChoicesHandler(Handler, ABC):
    """Streams or collects a reply's choices.

    An endpoint says only how to list tokens, and how to lay out its choices.
    """

    repeats_prompt: ClassVar[bool] = False  # Each choice tells of its prompt, and not only the first.
    shows_only_text: ClassVar[bool] = True  # Of a token, unless the request asks for more.
    tells_labels: ClassVar[bool] = False  # A trainer's, for the weights, even in a reply of one version.
    _written_for: tuple[str | None, ...] = ()  # The fingerprint in `_stream_envelope` and `_templates`.
    _stream_envelope: Json
    _templates: dict[int, tuple[bytes, bytes]]

    @abstractmethod
    def _body(self, choices: list[Written], streamed: bool) -> Json:
        """The endpoint's own fields, for a chunk's one event or for every choice joined."""

    def _token_arrays(self, delta: Delta) -> Arrays:
        if not self._fields.return_token_ids:
            return {}
        return {"token_ids": JsonArray(token.record.token_id for token in delta.tokens)}

    def _prompt_arrays(self, opening: Delta) -> Arrays:
        arrays: Arrays = {}
        if self._fields.return_token_ids:
            arrays["prompt_token_ids"] = JsonArray(self._choices[opening.choice].prompt)
        if (count := top_count(self._model, self._fields.prompt_logprobs)) is not None:
            arrays["prompt_logprobs"] = JsonArray(self._formats.prompt(opening.prompt or (), count))
        return arrays

    def _shows(self, delta: Delta) -> bool:
        return True

    async def whole(self, events: Events) -> Json:
        kept: list[list[Delta]] = [[] for _ in self._choices]
        written: list[list[Written]] = [[] for _ in self._choices]

        def collect(deltas: list[Delta]) -> None:
            for delta in deltas:
                self._count(delta)
                own = kept[delta.choice]
                own.append(delta)
                if len(own) >= _EVENTS_KEPT or delta.prompt or delta.finish_reason:
                    part = join(own)
                    bare = part._replace(tokens=(), prompt=None if part.prompt is None else ())
                    written[delta.choice].append(Written(bare, self._arrays(part)))
                    own.clear()

        async with aclosing(events):
            async for deltas in events:
                await self._without_stalling(collect, deltas)
        choices = [
            Written(join(part.delta for part in parts), joined(part.arrays for part in parts))
            for parts in written
        ]
        usage = self._usage(sum(self.reply.num_cached_tokens[:: self._fields.n]))
        return {**self._envelope(), **self._body(choices, False), "usage": usage}

    async def stream(self, events: Events) -> AsyncGenerator[list[Event], None]:
        """One chunk an event, so a choice's chunks do not depend on how its tokens were grouped."""
        async with aclosing(events):
            async for deltas in events:
                chunks = await self._without_stalling(self._chunks, deltas)
                if chunks or self.context.resumed:  # A replay can take long, and its status need not wait.
                    yield chunks
        if self._options.include_usage and (event_id := self.cursor.advance(len(self._choices), True)):
            usage = self._usage(self.cursor.num_cached_tokens)
            yield [Event(event_id, {**self._envelope(), **self._body([], True), "usage": usage})]

    async def _without_stalling(self, work: Callable[[list[Delta]], _T], deltas: list[Delta]) -> _T:
        """Logprobs can take seconds to write out, and other streams must keep flowing."""
        is_long = len(deltas) > _MANY_EVENTS and self._choices[0].params.logprobs is not None
        if is_long or any(delta.prompt for delta in deltas):
            return await asyncio.to_thread(work, deltas)
        return work(deltas)

    @cached_property
    def _options(self) -> StreamOptions:
        if self._model.settings.enable_force_include_usage:
            return StreamOptions(include_usage=True, continuous_usage_stats=True)
        return self._fields.stream_options or StreamOptions()

    def _chunks(self, deltas: list[Delta]) -> list[Event]:
        if self._written_for != (self.reply.fingerprint,):
            self._written_for = (self.reply.fingerprint,)
            self._stream_envelope = self._envelope()
            self._templates = {}
            self.cursor.begin(self.resumable_fingerprint())
        chunks = []
        for delta in deltas:
            self._count(delta)
            choice, text, _, finish_reason, _, prompt, parts, _ = delta
            is_only_text = self._lists_nothing and finish_reason is None and prompt is None and parts is None
            if not (is_only_text or self._shows(delta)):
                continue
            cached = 0 if choice % self.choices_per_prompt else self.reply.num_cached_tokens[choice]
            if (event_id := self.cursor.advance(choice, finish_reason is not None, cached)) is None:
                continue
            if is_only_text:
                head, tail = self._templates.get(choice) or self._new_template(choice)
                chunks.append(Event(event_id, head + orjson.dumps(text) + tail))
            else:
                chunks.append(Event(event_id, self._stream_envelope | self._chunk(delta)))
        return chunks

    @cached_property
    def _lists_nothing(self) -> bool:
        """Whether a choice's chunks, between its first and its last, differ only in their text."""
        lists_tokens = self._fields.return_token_ids or self._choices[0].params.logprobs is not None
        return self.shows_only_text and not (lists_tokens or self._options.continuous_usage_stats)

    def _new_template(self, choice: int) -> tuple[bytes, bytes]:
        """The JSON before and after the text of such a chunk.

        Writing it for each token would halve the rate.
        """
        mark = secrets.token_hex(16)
        head, tail = dumps(self._stream_envelope | self._chunk(Delta(choice, mark))).split(orjson.dumps(mark))
        self._templates[choice] = head, tail
        return head, tail

    def _chunk(self, delta: Delta) -> Json:
        chunk = self._body([Written(delta, self._arrays(delta))], True)
        if self._options.include_usage:
            so_far = _counts(len(self._choices[delta.choice].prompt), self._num_tokens[delta.choice])
            chunk["usage"] = so_far if self._options.continuous_usage_stats else None
        return chunk

    def _arrays(self, delta: Delta) -> Arrays:
        """A prompt is written once, however many choices tell of it."""
        arrays = self._token_arrays(delta)
        if delta.prompt is None or (delta.choice and not self.repeats_prompt):
            return arrays
        prompt = delta.choice // self._fields.n
        shared, num_users = self._written_prompts.pop(prompt, ({}, 0))
        shared = shared or self._prompt_arrays(delta)
        if self.repeats_prompt and num_users + 1 < self._fields.n:
            self._written_prompts[prompt] = shared, num_users + 1
        return joined([shared, arrays])

    @cached_property
    def _written_prompts(self) -> dict[int, tuple[Arrays, int]]:
        return {}

    def _prompt_bytes(self) -> int:
        telling = self._choices if self.repeats_prompt else self._choices[:1]
        return self._bytes_per_prompt_token() * sum(len(choice.prompt) for choice in telling)

    def _bytes_per_prompt_token(self) -> int:
        return TOKEN_BYTES * self._fields.return_token_ids + logprob_bytes(
            top_count(self._model, self._fields.prompt_logprobs)
        )

    def _num_counts(self) -> int:
        """The chunk with the usage has one of its own."""
        return len(self._choices) + 1

    def _choice(self, written: Written) -> Json:
        delta = written.delta
        choice = {
            "index": delta.choice,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        return choice | picked(written.arrays, "token_ids") | self._for_trainers(delta)

    def _count(self, delta: Delta) -> None:
        super()._count(delta)
        if self._model.routes:
            self._experts[delta.choice] += b"".join(token.record.experts for token in delta.tokens)

    @cached_property
    def _experts(self) -> list[bytearray]:
        return [bytearray() for _ in self._choices]

    def _for_trainers(self, delta: Delta) -> Json:
        """Versions are told only if they matter, so that an updated server's reply is that of a fresh one."""
        fields: Json = {}
        if delta.finish_reason is None:
            return fields
        is_labelled = any(
            each.version.label != FIRST_VERSION.label for each in self.reply.stretches[delta.choice]
        )
        if self.reply.is_mixed or self._fields.return_weight_versions or (is_labelled and self.tells_labels):
            fields["weight_versions"] = self._weight_versions(delta.choice)
        if self._model.routes:
            fields["routed_experts"] = routed_experts(self._experts[delta.choice], *self._model.routes)
        return fields

    def _prompt_fields(self, choices: list[Written]) -> Json:
        """What the first of these choices tells of its prompt."""
        return picked(choices[0].arrays, "prompt_token_ids", "prompt_logprobs") if choices else {}

    def _envelope(self) -> Json:
        return {
            "id": self._id,
            "created": self.context.origin.created,
            "model": self.model_name,
            "system_fingerprint": self._fingerprint(),
            "seed": self._choices[0].params.seed,
        }

    def _usage(self, num_cached_tokens: int) -> Json:
        """Each prompt counts once, whatever n is."""
        prompt_tokens = sum(len(choice.prompt) for choice in self._choices[:: self._fields.n])
        counts = _counts(prompt_tokens, sum(self._num_tokens))
        if self._model.parsers.reasoning and self.is_dialogue:
            counts["completion_tokens_details"] = {"reasoning_tokens": self._num_reasoning_tokens}
        return {**counts, "prompt_tokens_details": {"cached_tokens": num_cached_tokens}}


def picked(arrays: Arrays, *names: str) -> Json:
    return {name: arrays[name] for name in names if name in arrays} if arrays else {}


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
