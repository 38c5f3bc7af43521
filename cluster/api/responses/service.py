"""The Responses endpoints, apart from how they are reached: running a response, and keeping it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import orjson

from seriatim.cluster.api.common.event_ids import Event
from seriatim.cluster.api.common.limits import Quota
from seriatim.cluster.api.common.service import Service, as_request_error
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.parsing import MAX_BODY_BYTES
from seriatim.cluster.api.responses.handler import ResponseHandler
from seriatim.cluster.api.responses.input_items import page_of
from seriatim.cluster.api.responses.log import home_of
from seriatim.cluster.api.responses.protocol import InputItem, ResponsesRequest
from seriatim.cluster.api.responses.store import LEASE_S
from seriatim.cluster.protocol.errors import RequestError, bad_field, brief, shutting_down
from seriatim.cluster.protocol.json_text import Json, dumps
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.log import logger

MAX_BACKGROUND_RESPONSES = 1024  # That one ingress replica runs at once.
RENEW_S = 1.0  # This is also how long a cancelled response that has no token yet may go on waiting.
Batches = AsyncGenerator[list[Json], None]
Stream = AsyncGenerator[list[Event], None]
StoreCall = Callable[..., Awaitable[Any]]  # The name of a method of the store, then its arguments.


class ResponsesService:
    """Runs responses, in the foreground or the background, and stores them. Make it outside any request."""

    def __init__(self, service: Service, call_store: StoreCall) -> None:
        self._service = service
        self._call_store = call_store
        self._background = Background()
        self._running = Quota(MAX_BACKGROUND_RESPONSES, len(service.keys))

    async def accept(self, body: Any, context: RequestContext) -> tuple[ResponseHandler, list[str]]:
        (request, context), unknown = await self._service.accept(
            ResponsesRequest, lambda model, request, context: (request, context), body, context
        )
        earlier: list[Json] = []
        if request.previous_response_id is not None:
            history, response = await self._store(
                "conversation", context.tenant, request.previous_response_id
            )
            earlier = [*orjson.loads(history), *orjson.loads(response)["output"]]
        given = await self._items(request, context.tenant)
        parts = request, context, earlier, given
        handler = await self._service.in_thread(parts, ResponseHandler, self._service.model, *parts)
        return handler, [*handler.toolbox.left_out, *unknown]

    async def whole(self, handler: ResponseHandler) -> Json:
        if handler.request.background:
            return await self._start(handler)
        async for _ in handler.stream(self._service.events(handler)):
            pass
        response: Json = (await self._keep(handler, handler.last_event()))["response"]
        return response

    async def stream(self, handler: ResponseHandler) -> Stream:
        """It raises only before its first event. After that, a failure is the last event."""
        if not handler.request.background:
            batches = self._in_foreground(handler)
        else:
            if not handler.context.resumed:
                await self._start(handler)
            batches = self._stored_events(handler.context.tenant, handler.log.id, -1)
        async with aclosing(batches):
            async for batch in batches:
                handler.cursor.begin(handler.resumable_fingerprint())
                events = []
                for data in batch:
                    if data["type"] == "error" or (
                        data["type"] == "response.failed" and not handler.request.background
                    ):
                        events.append(Event(None, data))
                    elif event_id := handler.cursor.advance(0, False, handler.reply.num_cached_tokens[0]):
                        events.append(Event(event_id, data))
                yield events

    async def retrieve(self, tenant: str, response_id: str) -> Json:
        return dict(orjson.loads(await self._store("get", tenant, response_id)))

    async def input_items(
        self, tenant: str, response_id: str, after: str | None, limit: int, order: str
    ) -> Json:
        history = orjson.loads(await self._store("history", tenant, response_id))
        return await self._service.in_thread(history, page_of, response_id, history, after, limit, order)

    async def resume(self, tenant: str, response_id: str, starting_after: int) -> Stream:
        """A background response's events, whose ids here are their numbers."""
        async with aclosing(self._stored_events(tenant, response_id, starting_after)) as batches:
            async for batch in batches:
                yield [
                    Event(None if data["type"] == "error" else str(data["sequence_number"]), data)
                    for data in batch
                ]

    async def cancel(self, tenant: str, response_id: str) -> Json:
        return dict(orjson.loads(await self._store("cancel", tenant, response_id)))

    async def delete(self, tenant: str, response_id: str) -> Json:
        await self._store("delete", tenant, response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    async def _stored_events(self, tenant: str, response_id: str, starting_after: int) -> Batches:
        """A batch may be empty. If the store is lost or this replica stops, the last event is an `error`."""
        first = starting_after + 1
        is_all = has_begun = False
        while not is_all:
            try:
                if self._service.has_stopped:
                    raise shutting_down()
                events, is_all = await self._store("read", tenant, response_id, first)
            except RequestError as error:
                if not has_begun:
                    raise
                yield [{**error.body()["error"], "type": "error", "sequence_number": first}]
                return
            first += len(events)
            has_begun = True
            yield list(map(orjson.loads, events))

    async def _store(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(LEASE_S):
                result = await self._call_store(method, *arguments)
        except Exception as error:
            raise RequestError(f"the response store did not answer ({brief(error)})", status=503) from None
        if isinstance(result, RequestError):
            raise result
        return result

    async def _items(self, request: ResponsesRequest, tenant: str) -> list[InputItem]:
        """With each reference replaced by the output item that it names."""
        if isinstance(request.input, str):
            return [InputItem(role="user", content=request.input)]
        items = list(request.input)
        outputs = dict[str, list[Json]]()
        size = 0
        for index, item in enumerate(items):
            if item.type == "item_reference":
                home, place = home_of(item.id or "") or ("", 0)
                try:
                    outputs[home] = outputs.get(home) or (await self.retrieve(tenant, home))["output"]
                    items[index] = InputItem.model_validate(outputs[home][place])
                except (RequestError, IndexError) as error:
                    if isinstance(error, RequestError) and error.status != 404:
                        raise
                    problem = f"input[{index}].id: names no item of a response that is still stored"
                    raise RequestError(problem, f"input[{index}].id", 404, "response_not_found") from None
                if (size := size + len(orjson.dumps(outputs[home][place]))) > MAX_BODY_BYTES:
                    raise bad_field("input", f"refers to more than {MAX_BODY_BYTES} bytes of items")
        return items

    async def _in_foreground(self, handler: ResponseHandler) -> Batches:
        try:
            async with aclosing(handler.stream(self._service.events(handler))) as batches:
                async for batch in batches:
                    yield batch
            last = handler.last_event()
        except Exception as error:
            if not handler.log.num_events:
                raise
            last = _failure(handler, error)
        yield [await self._keep(handler, last)]

    async def _keep(self, handler: ResponseHandler, last: Json) -> Json:
        """It is stored before the client can know that it ended. If it cannot be, its `store` says false."""
        if not handler.request.store:
            return last
        try:
            if await self._store(
                "put",
                handler.context.tenant,
                handler.log.id,
                dumps(last["response"]),
                orjson.dumps(handler.history),
            ):
                return last
            logger.warning("A response was not stored: there is no room for it within --response-store-bytes")
        except RequestError as error:
            logger.warning("A response was not stored: %s", error)
        return last | {"response": last["response"] | {"store": False}}

    async def _start(self, handler: ResponseHandler) -> Json:
        """Whatever is wrong with the request is still raised here, before it is queued."""
        self._service.reply_memory.check(handler.size.expected_bytes)
        await self._service.compile(handler)
        tenant = handler.context.tenant
        if not self._running.has_room(tenant):
            raise RequestError(
                f"{self._running.used} background responses are running already; try later",
                "background",
                429,
                "rate_limit_exceeded",
            )
        self._running.add(tenant)
        try:
            await self._store("open", tenant, events := handler.log.queue(), orjson.dumps(handler.history))
        except BaseException:
            self._running.add(tenant, -1)
            raise
        self._background.start(self._in_background(handler))
        return dict(events[-1]["response"])

    async def _in_background(self, handler: ResponseHandler) -> None:
        """One call to the store at a time keeps events in order, and those made meanwhile go in the next."""
        unsent: list[Json] = []
        news = asyncio.Event()

        async def generate() -> None:
            try:
                async with aclosing(handler.stream(self._service.events(handler))) as batches:
                    async for batch in batches:
                        unsent.extend(batch)
                        news.set()
                unsent.append(handler.last_event())
            except Exception as error:
                unsent.append(_failure(handler, error))
            news.set()

        generating = asyncio.create_task(generate())
        wanted = True
        try:
            with self._service.limiter.busy():
                while wanted:
                    timer = asyncio.get_running_loop().call_later(RENEW_S, news.set)
                    await news.wait()
                    timer.cancel()
                    news.clear()
                    batch = unsent[:]
                    unsent[:] = []
                    wanted = await self._store("append", handler.context.tenant, handler.log.id, batch)
        except RequestError as error:
            logger.warning("A background response was given up: %s", error)
        finally:
            generating.cancel()
            self._running.add(handler.context.tenant, -1)


def _failure(handler: ResponseHandler, error: Exception) -> Json:
    failure = as_request_error(error)
    return handler.log.fail(failure.message, failure.status)
