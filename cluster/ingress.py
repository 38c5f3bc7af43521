"""The Ingress deployment. Its public methods are the handle API."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from seriatim.cluster.api.chat import ChatView
from seriatim.cluster.api.chat_types import ChatCompletion, ChatCompletionChunk, ChatRequest
from seriatim.cluster.api.completion_types import Completion, CompletionRequest
from seriatim.cluster.api.completions import CompletionView
from seriatim.cluster.api.routes import build_routes
from seriatim.cluster.api.served_model import ServedModel
from seriatim.cluster.api.service import Service
from seriatim.cluster.api.view import Json, View
from seriatim.cluster.engine_client import EngineClient
from seriatim.cluster.errors import bad_field
from seriatim.cluster.output.receiver import Receiver
from seriatim.cluster.private_ray import keep_replica_on_loopback
from seriatim.cluster.settings import Settings


class Ingress:
    async def __init__(self, settings: Settings, engine: Any) -> None:  # type: ignore[misc]  # Serve awaits it.
        keep_replica_on_loopback()
        receiver = Receiver()
        model = await asyncio.to_thread(ServedModel, settings)
        await asyncio.to_thread(model.grammars.start)
        status = await engine.status.remote()  # No route is served until the model can answer.
        self._service = Service(model, EngineClient(engine, receiver, status.fingerprint))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self._service)

    async def chat(self, request: ChatRequest | Mapping[str, Any]) -> ChatCompletion:
        return ChatCompletion.model_validate(await self._whole(ChatRequest, ChatView, request))

    async def chat_stream(
        self, request: ChatRequest | Mapping[str, Any]
    ) -> AsyncIterator[ChatCompletionChunk]:
        async with aclosing(self._stream(ChatRequest, ChatView, request)) as chunks:
            async for chunk in chunks:
                yield ChatCompletionChunk.model_validate(chunk)

    async def completions(self, request: CompletionRequest | Mapping[str, Any]) -> Completion:
        return Completion.model_validate(await self._whole(CompletionRequest, CompletionView, request))

    async def completions_stream(
        self, request: CompletionRequest | Mapping[str, Any]
    ) -> AsyncIterator[Completion]:
        async with aclosing(self._stream(CompletionRequest, CompletionView, request)) as chunks:
            async for chunk in chunks:
                yield Completion.model_validate(chunk)

    async def _whole(self, kind: Any, endpoint: Callable[..., View], request: Any) -> Json:
        view, _ = await self._service.accept(kind, endpoint, request)
        if view.streamed:
            raise bad_field("stream", "is true, so call the method that ends in _stream")
        return await view.whole(self._service.events(view))

    async def _stream(
        self, kind: Any, endpoint: Callable[..., View], request: Any
    ) -> AsyncGenerator[Json, None]:
        if isinstance(request, BaseModel):
            request = request.model_copy(update={"stream": True})
        elif isinstance(request, Mapping):
            request = {**request, "stream": True}
        view, _ = await self._service.accept(kind, endpoint, request)
        async with aclosing(view.stream(self._service.events(view))) as batches:
            async for batch in batches:
                for chunk in batch:
                    yield chunk
