"""The handler of /v1/responses. A response that is not streamed is its stream's last event."""

import hashlib
import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from seriatim.cluster.api.common.handler import DialogueHandler
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.conversation import Dialogue
from seriatim.cluster.api.inputs.sampling import Budget, check_top_count
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.responses.custom_input import CustomInput
from seriatim.cluster.api.responses.input import kept, turns_of
from seriatim.cluster.api.responses.log import CUT_SHORT, ResponseLog
from seriatim.cluster.api.responses.protocol import InputItem, ResponsesRequest
from seriatim.cluster.api.responses.tools import HostedTool, Tool, Toolbox, described
from seriatim.cluster.api.responses.truncation import truncated
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.messages import Turn
from seriatim.cluster.text.parsers.parser import Part
from seriatim.cluster.text.pipeline import Delta, Events, Token
from seriatim.cluster.text.template_messages import with_instruction

_LOGPROBS = "message.output_text.logprobs"
_NOT_HERE = {"n": 1, "best_of": None, "prompt_logprobs": None, "return_token_ids": False}
# No open model was trained on the field, so it is said in words.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough and detailed answers."}


def _writable(digits: str) -> int | float:
    """Schemas are echoed, and may hold integers past the 64 bits that a reply can."""
    return int(digits) if -(2**63) <= int(digits) < 2**64 else float(digits)


def _check(model: ServedModel, request: ResponsesRequest) -> None:
    for name, usual in _NOT_HERE.items():
        if getattr(request, name) != usual:
            raise bad_field(name, "is not supported on this route", "unsupported_parameter")
    if request.background and not request.store:
        raise bad_field("background", "needs store to be true")
    check_top_count(model, "top_logprobs", request.top_logprobs)


def _toolbox(request: ResponsesRequest, earlier: Sequence[InputItem], given: Sequence[InputItem]) -> Toolbox:
    lists: dict[str, Sequence[Tool]] = {"tools": request.tools}
    lists["previous_response_id.tools"] = [tool for item in earlier for tool in item.tools]
    return Toolbox(lists | {f"input[{index}].tools": item.tools for index, item in enumerate(given)})


def _tokens_of(part: Part, tokens: Sequence[Token]) -> list[Token]:
    """Those of the content, with any that a parser held as framing and that have proved to be its text."""
    if part.kind != "content":
        return []
    rest = part.text.encode()
    first = len(tokens)
    while first and rest.endswith(tokens[first - 1].piece):
        rest = rest.removesuffix(tokens[first - 1].piece)
        first = first - 1
    return [token for index, token in enumerate(tokens) if index >= first or token.section == "content"]


class ResponseHandler(DialogueHandler):
    """One Responses request, and the events of its reply.

    `earlier` is the conversation of the previous response, and `given` the request's own items.
    """

    id_prefix = "resp_"
    keeps_stream = True

    def __init__(
        self,
        model: ServedModel,
        request: ResponsesRequest,
        context: RequestContext,
        earlier: Sequence[Json],
        given: Sequence[InputItem],
    ) -> None:
        _check(model, request)
        before = list(map(InputItem.model_validate, earlier))
        if not (turns := turns_of(before, given)):
            raise bad_field("input", "is required, and may not be empty")
        turns[:0] = [Turn("system", request.instructions)] if request.instructions else []
        if request.text.verbosity in _VERBOSITY:
            turns = with_instruction(turns, _VERBOSITY[request.text.verbosity])
        self.toolbox = _toolbox(request, before, given)
        tools = self.toolbox.plan(request.tool_choice, request.parallel_tool_calls)
        dialogue = Dialogue(turns, tools, request, request.reasoning.effort, "input", "reasoning.effort")
        budget = Budget.of(model, request, request.max_output_tokens, "max_output_tokens")
        if request.truncation == "auto" and request.truncate_prompt_tokens is None:
            dialogue, request.truncate_prompt_tokens = truncated(model, dialogue, context, budget)
        self._wants_logprobs = _LOGPROBS in request.include or request.top_logprobs > 0
        super().__init__(
            model, request, context, dialogue, budget, request.top_logprobs if self._wants_logprobs else None
        )

        self.request = request
        self.history = [*earlier, *map(kept, given)]
        self.log = ResponseLog(json.loads(json.dumps(self._settings(request)), parse_int=_writable))
        self._unlisted: list[Token] = []  # Since the last part.
        self._kind: str | None = None
        self._custom_input: CustomInput | None = None  # While the open item is a custom tool's call.
        self._finish_reason = "length"

    def _settings(self, request: ResponsesRequest) -> Json:
        params = self._choices[0].params
        echoed = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "top_logprobs")
        kept_as = ("previous_response_id", "store", "background")
        choice = request.tool_choice
        return {
            **{name: getattr(request, name) for name in (*echoed, *kept_as)},
            "id": self._stored_id(),
            "created_at": self.context.origin.created,
            "model": self.model_name,
            "seed": params.seed,
            "template_date": self._date,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [described(tool) for tool in request.tools if not isinstance(tool, HostedTool)],
            "tool_choice": choice if isinstance(choice, str) else choice.described(),
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            "text": {"format": request.text.format.described(), "verbosity": request.text.verbosity},
            "truncation": request.truncation,
        }

    def _stored_id(self) -> str:
        """Logs have the shorter id, which does not open it. Another tenant's replay gets another."""
        parts = (self.context.tenant.encode(), self.context.origin.nonce)
        return self.id_prefix + hashlib.sha256(b"response".join(parts)).hexdigest()[:48]

    async def stream(self, events: Events) -> AsyncGenerator[list[Json], None]:
        """Every event but the last, which `last_event` makes. The first waits for the model's first token."""
        async with aclosing(events):
            async for deltas in events:
                batch = [] if self.log.is_running else self.log.begin(self._fingerprint())
                if batch := batch + [event for delta in deltas for event in self._events(delta)]:
                    yield batch

    def last_event(self) -> Json:
        prompt_tokens = len(self._choices[0].prompt)
        (num_tokens,) = self._num_tokens
        resumed = self.context.resumed
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": resumed.num_cached_tokens if resumed else self.reply.num_cached_tokens[0],
                "cache_write_tokens": 0,
            },
            "output_tokens": num_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": prompt_tokens + num_tokens,
        }
        return self.log.finish(self._finish_reason, {"usage": usage, **self._versions_if_mixed()})

    def _events(self, delta: Delta) -> Iterator[Json]:
        self._count(delta)
        if self._wants_logprobs:
            self._unlisted += (token for token in delta.tokens if token.piece)
        for part in (
            ([Part("content", delta.text)] if delta.text else []) if delta.parts is None else delta.parts
        ):
            if part.kind == "reasoning" and not self.request.include_reasoning:
                self._unlisted = []
                continue
            if part.kind != self._kind or part.name is not None:
                yield from self.log.close_item("completed")
                yield from self._open(part)
            logprobs = self._formats.chat(_tokens_of(part, self._unlisted))
            self._unlisted = []
            if text := self._custom_input.feed(part.text) if self._custom_input else part.text:
                yield self.log.add_text(text, logprobs)
        if delta.finish_reason is not None:
            self._finish_reason = delta.finish_reason
            is_whole = delta.finish_reason not in CUT_SHORT
            if self._kind is None or (self._kind == "reasoning" and is_whole):  # Clients look for an answer.
                yield from self.log.close_item("completed")
                yield from self._open(Part("content", ""))
            yield from self.log.close_item("completed" if is_whole else "incomplete")

    def _open(self, part: Part) -> list[Json]:
        self._kind = part.kind
        self._custom_input = None
        if part.name is None:
            return self.log.open_item("reasoning" if part.kind == "reasoning" else "message")
        tool = self.toolbox.by_full_name[part.name]
        fields = {"name": tool.name, "call_id": self._call_id(0, part.call)}
        fields |= {"namespace": tool.namespace} if tool.namespace else {}
        if not tool.function.is_custom:
            return self.log.open_item("function_call", **fields)
        self._custom_input = CustomInput()
        return self.log.open_item("custom_tool_call", **fields)
