"""The table of endpoints that take a JSON body. The HTTP routes and the handle's methods are made from it."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel

from seriatim.cluster.api.chat.handler import ChatHandler
from seriatim.cluster.api.chat.protocol import ChatCompletion, ChatCompletionChunk, ChatRequest
from seriatim.cluster.api.common.choices import ChoicesHandler
from seriatim.cluster.api.common.event_ids import Event
from seriatim.cluster.api.common.service import Service
from seriatim.cluster.api.completions.handler import CompletionHandler
from seriatim.cluster.api.completions.protocol import Completion, CompletionRequest
from seriatim.cluster.api.generate.handler import GenerateHandler
from seriatim.cluster.api.generate.offline import OfflineChat, OfflineHandler, OfflinePrompt
from seriatim.cluster.api.generate.protocol import GenerateRequest, GenerateResponse
from seriatim.cluster.api.generate.render import render_chat, render_completions
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.fields import Fields
from seriatim.cluster.api.messages.handler import MessagesHandler
from seriatim.cluster.api.messages.prompt import count_tokens
from seriatim.cluster.api.messages.protocol import (
    CountTokensRequest,
    MessageEvent,
    MessageReply,
    MessagesRequest,
    TokenCountReply,
)
from seriatim.cluster.api.responses.protocol import Response, ResponseEvent, ResponsesRequest
from seriatim.cluster.api.responses.service import ResponsesService
from seriatim.cluster.api.tokenization import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
    detokenize,
    tokenize,
)


class Services(NamedTuple):
    """What an ingress gives every endpoint."""

    core: Service
    responses: ResponsesService


class Accepted(NamedTuple):
    """A valid request. It has a `stream` if it asked for one, and is otherwise answered by `whole`."""

    ignored_fields: list[str]
    whole: Callable[[], Awaitable[Any]]
    stream: Callable[[], AsyncGenerator[list[Event], None]] | None = None


Accept = Callable[[Services, Any, RequestContext], Awaitable[Accepted]]


@dataclass(frozen=True)
class Endpoint:
    """A POST route at `path`. On the handle it is `method`, and `method`_stream if it has a `chunk` type."""

    path: str | None
    method: str | None
    bodies: tuple[type[Fields], ...]
    accept: Accept
    reply: Any = None  # A pydantic model, or a list of one.
    chunk: type[BaseModel] | None = None
    names_events: bool = False  # Each event is named by its type, and no [DONE] follows the last.


def _generating(
    path: str,
    method: str,
    body: type[Any],
    make_handler: Callable[..., ChoicesHandler],
    reply: type[BaseModel],
    chunk: type[BaseModel],
) -> Endpoint:
    async def accept(services: Services, given: Any, context: RequestContext) -> Accepted:
        handler, ignored = await services.core.accept(body, make_handler, given, context)
        events = services.core.events(handler)
        stream = partial(handler.stream, events) if handler.streamed else None
        return Accepted(ignored, partial(handler.whole, events), stream)

    return Endpoint(path, method, (body,), accept, reply, chunk)


def _computed(body: type[Any], function: Callable[..., Any]) -> Accept:
    """For an endpoint that needs no engine."""

    async def accept(services: Services, given: Any, context: RequestContext) -> Accepted:
        reply, ignored = await services.core.accept(body, function, given, context)

        async def whole() -> Any:
            return reply

        return Accepted(ignored, whole)

    return accept


async def _accept_response(services: Services, given: Any, context: RequestContext) -> Accepted:
    handler, ignored = await services.responses.accept(given, context)
    stream = partial(services.responses.stream, handler) if handler.streamed else None
    return Accepted(ignored, partial(services.responses.whole, handler), stream)


async def _accept_message(services: Services, given: Any, context: RequestContext) -> Accepted:
    handler, unknown = await services.core.accept(MessagesRequest, MessagesHandler, given, context)
    events = services.core.events(handler)
    stream = partial(handler.stream, events) if handler.streamed else None
    return Accepted([*unknown, *handler.unhonoured_fields], partial(handler.whole, events), stream)


async def _accept_tokenize(services: Services, given: Any, context: RequestContext) -> Accepted:
    is_chat = isinstance(given, dict) and given.get("messages") is not None
    accept = _computed(TokenizeChatRequest if is_chat else TokenizeTextRequest, tokenize)
    return await accept(services, given, context)


async def _accept_offline(services: Services, given: Any, context: RequestContext) -> Accepted:
    kind: Any = OfflineChat if isinstance(given, dict) and "messages" in given else OfflinePrompt
    handler, ignored = await services.core.accept(kind, OfflineHandler, given, context)

    async def whole() -> Any:
        if not handler.request.check_only:
            return await handler.whole(services.core.events(handler))
        services.core.reply_memory.check(handler.size.expected_bytes)
        await services.core.compile(handler)
        return {}

    return Accepted(ignored, whole)


ENDPOINTS = (
    _generating(
        "/v1/chat/completions", "chat", ChatRequest, ChatHandler, ChatCompletion, ChatCompletionChunk
    ),
    _generating(
        "/v1/completions", "completions", CompletionRequest, CompletionHandler, Completion, Completion
    ),
    _generating(
        "/inference/v1/generate",
        "generate",
        GenerateRequest,
        GenerateHandler,
        GenerateResponse,
        GenerateResponse,
    ),
    Endpoint(
        "/v1/responses",
        "responses",
        (ResponsesRequest,),
        _accept_response,
        Response,
        ResponseEvent,
        names_events=True,
    ),
    Endpoint(
        "/v1/messages",
        "messages",
        (MessagesRequest,),
        _accept_message,
        MessageReply,
        MessageEvent,
        names_events=True,
    ),
    Endpoint(
        "/v1/messages/count_tokens",
        "count_tokens",
        (CountTokensRequest,),
        _computed(CountTokensRequest, count_tokens),
        TokenCountReply,
    ),
    Endpoint(
        "/v1/chat/completions/render",
        "render_chat",
        (ChatRequest,),
        _computed(ChatRequest, render_chat),
        GenerateRequest,
    ),
    Endpoint(
        "/v1/completions/render",
        "render_completions",
        (CompletionRequest,),
        _computed(CompletionRequest, render_completions),
        list[GenerateRequest],
    ),
    Endpoint("/tokenize", None, (TokenizeTextRequest, TokenizeChatRequest), _accept_tokenize),
    Endpoint("/detokenize", None, (DetokenizeRequest,), _computed(DetokenizeRequest, detokenize)),
    Endpoint(None, "offline", (OfflinePrompt, OfflineChat), _accept_offline, dict),
)
ROUTES = {endpoint.path: endpoint for endpoint in ENDPOINTS if endpoint.path}
