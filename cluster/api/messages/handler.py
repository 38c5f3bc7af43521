"""The handler of /v1/messages. A reply that is not streamed is its stream, collected."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace

from seriatim.cluster.api.common.event_ids import Event
from seriatim.cluster.api.common.handler import DialogueHandler
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.sampling import Budget
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.messages.blocks import BlockWriter, MessageCollector
from seriatim.cluster.api.messages.prompt import count_tokens, dialogue_of, own_field_names
from seriatim.cluster.api.messages.protocol import MessagesRequest, StopReason
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.parsers.parser import Part
from seriatim.cluster.text.pipeline import Delta, Events

_NOT_HERE = {"n": 1, "best_of": None, "prompt_logprobs": None, "return_token_ids": False}
_MAX_NAMED_FIELDS = 16


def _too_long(model: ServedModel, request: MessagesRequest, context: RequestContext) -> RequestError:
    """In Anthropic's words, by which an agent knows that it has to shorten its history, and by how much."""
    count = count_tokens(model, request, context)["input_tokens"]
    problem = f"prompt is too long: {count} tokens > {model.max_model_len - 1} maximum"
    return RequestError(problem, "messages", code="context_length_exceeded")


class MessagesHandler(DialogueHandler):
    """One Messages request, and its reply as Anthropic lays it out."""

    id_prefix = "msg_"

    def __init__(self, model: ServedModel, request: MessagesRequest, context: RequestContext) -> None:
        for name, usual in _NOT_HERE.items():
            if getattr(request, name) != usual:
                raise bad_field(name, "is not supported on this route", "unsupported_parameter")
        if request.stop_sequences:
            if request.stop:
                raise bad_field("stop", "cannot be combined with stop_sequences")
            request = request.model_copy(update={"stop": request.stop_sequences})
        # Agents ask for more tokens than most contexts hold, so the limit yields to the context.
        budget = replace(Budget.of(model, request, request.max_tokens), param=None)
        try:
            with own_field_names(request):
                super().__init__(model, request, context, dialogue_of(model, request), budget, None)
        except RequestError as error:
            if (error.param, error.code) != ("messages", "context_length_exceeded"):
                raise
            raise _too_long(model, request, context) from None
        thinking = request.thinking
        eager_tools = {tool.name for tool in request.tools if tool.eager_input_streaming}
        self.unhonoured_fields = request.unhonoured_fields()[:_MAX_NAMED_FIELDS]
        self._request = request
        self._has_thinking = thinking is None or thinking.type != "disabled"
        self._blocks = BlockWriter(thinking is None or thinking.display != "omitted", eager_tools)

    async def whole(self, events: Events) -> Json:
        collector = MessageCollector()
        async with aclosing(self._batches(events)) as batches:
            async for batch in batches:
                for event in batch:
                    collector.add(event)
        return collector.message

    async def stream(self, events: Events) -> AsyncGenerator[list[Event], None]:
        async with aclosing(self._batches(events)) as batches:
            async for batch in batches:
                self.cursor.begin(self.resumable_fingerprint())
                unsent = [
                    Event(event_id, event)
                    for event in batch
                    if (event_id := self.cursor.advance(0, False, self.reply.num_cached_tokens[0]))
                ]
                if unsent or self.context.resumed:  # A replay can take long, and its status need not wait.
                    yield unsent

    async def _batches(self, events: Events) -> AsyncGenerator[list[Json], None]:
        with own_field_names(self._request):
            async with aclosing(events):
                async for deltas in events:
                    yield [event for delta in deltas for event in self._events(delta)]

    def _events(self, delta: Delta) -> Iterator[Json]:
        self._count(delta)
        if delta.prompt is not None:
            yield {"type": "message_start", "message": self._empty_message()}
        plain = [Part("content", delta.text)] if delta.text else []
        for part in plain if delta.parts is None else delta.parts:
            if part.kind != "reasoning" or self._has_thinking:
                yield from self._blocks.add(part, self._call_id(0, part.call) if part.name else "")
        if delta.finish_reason is None:
            return
        if self._blocks.kind is None or (self._blocks.kind == "reasoning" and delta.finish_reason == "stop"):
            yield from self._blocks.add(Part("content", ""))  # Clients look for an answer.
        yield from self._blocks.close()
        reason = self._stop_reason(delta)
        ending = {
            "stop_reason": reason,
            "stop_sequence": delta.stop_reason if reason == "stop_sequence" else None,
            **self._versions_if_mixed(),
        }
        yield {"type": "message_delta", "delta": ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def _empty_message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "system_fingerprint": self._fingerprint(),
            "seed": self._choices[0].params.seed,
            "template_date": self._date,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop_reason(self, last: Delta) -> StopReason:
        if last.finish_reason == "tool_calls":
            return "tool_use"
        if last.finish_reason == "abort":  # Sent back as the last message, the reply goes on.
            return "pause_turn"
        if last.finish_reason == "stop":
            return "stop_sequence" if isinstance(last.stop_reason, str) else "end_turn"
        (num_tokens,) = self._num_tokens
        is_full = len(self._choices[0].prompt) + num_tokens >= self._model.max_model_len
        is_short = num_tokens != self._budget.tokens
        return "model_context_window_exceeded" if is_full and is_short else "max_tokens"

    def _usage(self) -> Json:
        resumed = self.context.resumed
        cached = resumed.num_cached_tokens if resumed else self.reply.num_cached_tokens[0]
        usage: Json = {
            "input_tokens": len(self._choices[0].prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._num_tokens[0],
        }
        if self._model.parsers.reasoning:
            usage["output_tokens_details"] = {"thinking_tokens": self._num_reasoning_tokens}
        return usage
