"""/inference/v1/generate: token ids in, token ids out."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from seriatim.cluster.api.common.choices import Arrays, ChoicesHandler, Written
from seriatim.cluster.api.common.event_ids import Event
from seriatim.cluster.api.common.logprobs import by_id
from seriatim.cluster.api.generate.features import read_features
from seriatim.cluster.api.generate.protocol import GenerateRequest, ReplyFormat, SamplingParams
from seriatim.cluster.api.inputs.constraints import has_fixed_whitespace, read_constraint
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.fields import DeliveryFields, GenerationRequest, SamplingFields
from seriatim.cluster.api.inputs.reply_form import ReplyForm, reply_form
from seriatim.cluster.api.inputs.sampling import (
    Budget,
    check_choice_count,
    check_top_count,
    fit_prompt,
    make_choices,
)
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.inputs.tools import plan_tools
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.json_text import Json, JsonArray
from seriatim.cluster.text.pipeline import Delta, Events

_HOMES = dict.fromkeys(SamplingParams.model_fields, "sampling_params") | dict.fromkeys(
    ReplyFormat.model_fields, "reply_format"
)


@contextmanager
def _nested_errors() -> Iterator[None]:
    """Code that all endpoints share names a field by its place in chat."""
    try:
        yield
    except RequestError as error:
        if (home := _HOMES.get(re.split(r"[.\[]", error.param or "")[0])) is None:
            raise
        named = error.message.startswith(f"{error.param}: ")
        message = f"{home}.{error.message}" if named else error.message
        raise RequestError(message, f"{home}.{error.param}", error.status, error.code) from None


def _flat(request: GenerateRequest) -> GenerationRequest:
    """The same fields as the other endpoints have them, side by side."""
    fields = {name: getattr(request.sampling_params, name) for name in SamplingFields.model_fields}
    return GenerationRequest.model_construct(
        **fields, **{name: getattr(request, name) for name in DeliveryFields.model_fields}
    )


def _form(model: ServedModel, request: GenerateRequest, flat: GenerationRequest) -> ReplyForm:
    answer = read_constraint(model, flat)
    if (given := request.reply_format) is None:
        return ReplyForm(constraint=answer)
    tools = plan_tools(given.tools, given.tool_choice, given.parallel_tool_calls)
    opening = given.opening if model.parsers.reasoning else "answer"
    return reply_form(model, tools, opening, answer, has_fixed_whitespace(model, flat))


class GenerateHandler(ChoicesHandler):
    """One generate request, and its reply as vLLM lays it out."""

    shows_only_text = False
    tells_labels = True
    id_prefix = "generate-"

    def __init__(self, model: ServedModel, request: GenerateRequest, context: RequestContext) -> None:
        params = request.sampling_params
        flat = _flat(request)
        with _nested_errors():
            check_choice_count(flat, 1)
            check_top_count(model, "logprobs", params.logprobs)
            check_top_count(model, "prompt_logprobs", params.prompt_logprobs)
            budget = Budget.of(model, params, params.max_tokens)
            tokens = read_features(
                model, request.token_ids, request.features, context.image_salt(request.cache_salt)
            )
            tokens = fit_prompt(model, flat, budget, tokens, "token_ids")
            choices = make_choices(
                model, flat, context, budget, [tokens], params.logprobs, params.prompt_logprobs
            )
            super().__init__(
                model,
                flat,
                context,
                budget,
                choices,
                _form(model, request, flat),
                [file for _, file in tokens.images],
            )
        self._request = request

    async def whole(self, events: Events) -> Json:
        with _nested_errors():
            return await super().whole(events)

    async def stream(self, events: Events) -> AsyncGenerator[list[Event], None]:
        with _nested_errors():
            async with aclosing(super().stream(events)) as batches:
                async for batch in batches:
                    yield batch

    def _envelope(self) -> Json:
        envelope = super()._envelope()
        own_id = envelope.pop("id")
        return {"request_id": self._request.request_id or own_id, **envelope}

    def _shows(self, delta: Delta) -> bool:
        asked = self._fields.return_token_ids or self._fields.prompt_logprobs is not None
        return delta.prompt is None or (asked and delta.choice == 0)

    def _token_arrays(self, delta: Delta) -> Arrays:
        records = [token.record for token in delta.tokens]
        logprobs = {} if self._request.sampling_params.logprobs is None else {"content": by_id(records)}
        return {"token_ids": JsonArray(record.token_id for record in records), **logprobs}

    def _body(self, choices: list[Written], streamed: bool) -> Json:
        unasked = {} if streamed else {"prompt_logprobs": None}
        return {"choices": list(map(self._generated, choices)), **unasked, **self._prompt_fields(choices)}

    def _generated(self, written: Written) -> Json:
        delta, arrays = written
        return {
            "index": delta.choice,
            "token_ids": arrays["token_ids"],
            "logprobs": {"content": arrays["content"]} if "content" in arrays else None,
            "finish_reason": "stop" if delta.finish_reason == "tool_calls" else delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._for_trainers(delta),
        }
