"""The render routes: a chat or completion request, as the generate requests that give the same tokens."""

import json

from seriatim.cluster.api.chat.handler import ChatHandler
from seriatim.cluster.api.chat.protocol import ChatRequest
from seriatim.cluster.api.completions.handler import CompletionHandler
from seriatim.cluster.api.completions.protocol import CompletionRequest
from seriatim.cluster.api.generate.features import write_features
from seriatim.cluster.api.inputs.constraints import read_constraint
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.fields import GenerationRequest
from seriatim.cluster.api.inputs.parsing import MAX_BODY_BYTES
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.inputs.tools import ChatTools
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.protocol.request import Choice

# Each prompt of a list repeats the constraint and the other long fields.
MAX_RENDERED_BYTES = 4 * MAX_BODY_BYTES
# A seed that the request left out stays out, so that each call to generate draws its own.
_AS_GIVEN = {"n", "seed", "logit_bias", "allowed_token_ids", "bad_words", "stop", "stop_token_ids"}
_AS_GIVEN |= {"min_tokens", "ignore_eos", "skip_special_tokens"}
_AS_GIVEN |= {"logprob_token_ids", "routed_experts_prompt_start", "return_weight_versions"}
_AS_RESOLVED = ["max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"]
_AS_RESOLVED += ["presence_penalty", "frequency_penalty", "logprobs", "prompt_logprobs"]
_DELIVERY = {"stream", "stream_options", "return_token_ids", "cache_salt", "priority", "deadline_s"}


def render_chat(model: ServedModel, request: ChatRequest, context: RequestContext) -> Json:
    handler = ChatHandler(model, request, context)
    choice = handler.reply.request.choices[0]
    images = handler.reply.request.images
    body = _with_prompt(_shared_fields(model, request), choice)
    if images:
        body["features"] = write_features(choice.images, images)
    if (syntax := handler.form.syntax) is not None:
        tools = request.model_dump(include=set(ChatTools.model_fields), exclude_unset=True)
        body["reply_format"] = {"opening": syntax.opening, **tools}
    _check_sizes([body])
    return body


def render_completions(model: ServedModel, request: CompletionRequest, context: RequestContext) -> list[Json]:
    choices = CompletionHandler(model, request, context).reply.request.choices
    shared = _shared_fields(model, request)
    bodies = [_with_prompt(shared, choice) for choice in choices[:: request.n]]
    _check_sizes(bodies)
    return bodies


def _shared_fields(model: ServedModel, request: GenerationRequest) -> Json:
    params = request.model_dump(mode="json", include=_AS_GIVEN, exclude_unset=True)
    params["include_stop_str_in_output"] = request.include_stop_str_in_output
    structured: Json = {}
    if constraint := read_constraint(model, request):
        structured[constraint.kind] = (
            json.loads(constraint.source) if constraint.kind == "choice" else constraint.source
        )
    if request.structured_outputs and request.structured_outputs.disable_any_whitespace:
        structured["disable_any_whitespace"] = True
    return {
        "model": request.model if request.model in model.adapters else model.names[0],
        "request_id": str((request.model_extra or {}).get("request_id", ""))[:1024] or None,
        "sampling_params": params | ({"structured_outputs": structured} if structured else {}),
        "features": None,
        **request.model_dump(include=_DELIVERY, exclude_unset=True),
    }


def _with_prompt(shared: Json, choice: Choice) -> Json:
    resolved = {name: value for name in _AS_RESOLVED if (value := getattr(choice.params, name)) is not None}
    return shared | {
        "token_ids": list(choice.prompt),
        "sampling_params": shared["sampling_params"] | resolved,
    }


def _check_sizes(bodies: list[Json]) -> None:
    """Measured as Python writes JSON by default, which is the longest that a client would."""
    total = 0
    for size in (len(json.dumps(body)) for body in bodies):
        if size > MAX_BODY_BYTES:
            raise RequestError(f"the rendered request has {size} bytes, and generate takes {MAX_BODY_BYTES}")
        if (total := total + size) > MAX_RENDERED_BYTES:
            raise bad_field("prompt", f"renders to more than {MAX_RENDERED_BYTES} bytes; send fewer at once")
