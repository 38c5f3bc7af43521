"""The endpoints, apart from how they are reached. HTTP routes and handle methods both come here."""

import asyncio
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from seriatim.cluster.api.common.auth import ApiKeys
from seriatim.cluster.api.common.event_ids import cannot_resume, digest_of
from seriatim.cluster.api.common.handler import Handler
from seriatim.cluster.api.common.limits import ConcurrencyLimiter
from seriatim.cluster.api.common.reply_check import check_reply
from seriatim.cluster.api.common.reply_memory import ReplyMemory
from seriatim.cluster.api.common.request_stats import RequestStats
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.fields import ImageLink, ModelRequest
from seriatim.cluster.api.inputs.parsing import is_heavy, parse
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.media.urls import as_data_url, fetch_all, is_data_url
from seriatim.cluster.metrics.console import RefusalLog
from seriatim.cluster.metrics.server_metrics import ServerMetrics
from seriatim.cluster.protocol.errors import RequestError, shutting_down
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.runtime.log import frames_of, logger, request_id, set_request_id
from seriatim.cluster.text.output_processor import OutputProcessor
from seriatim.cluster.text.pipeline import Delta, Events, join

_Request = TypeVar("_Request", bound=ModelRequest)
_Result = TypeVar("_Result")
_MAX_NAMED_FIELDS = 16
_FIELD_PATH = re.compile(r"[\w.\[\]-]{1,80}", re.ASCII)  # Any other key may be a user's text.
GOODBYE_S = 2  # For the errors of requests that a drain has ended to be sent.


class TokenSource(Protocol):
    """Whatever runs requests for the endpoints: the engine client, or an engine in this process."""

    def events(self, reply: OutputProcessor) -> Events:
        """Run the reply's request. It raises RequestError or ends with every choice finished."""

    def fingerprints(self) -> Collection[str]:
        """Those of the engines."""

    def health(self) -> Json:
        """It raises RequestError if no request could be answered now."""

    def refuse(self, error: RequestError) -> None:
        """End every open request, and every later one, with this error."""


class Service:
    """Validates requests, applies the limits, and runs them on a token source."""

    def __init__(self, model: ServedModel, source: TokenSource) -> None:
        self.model = model
        self.source = source
        self.keys = ApiKeys(model.settings)
        self.limiter = ConcurrencyLimiter(model.settings.max_open_requests, len(self.keys))
        self.reply_memory = ReplyMemory(model.settings.max_reply_bytes)
        self.metrics = ServerMetrics(model.names[0], model.max_model_len)
        self.refusals = RefusalLog()
        self.has_stopped = False  # A drain's time is up.
        self._heavy_lane = ThreadPoolExecutor(1, "heavy requests")

    def health(self) -> Json:
        if self.limiter.is_shut:
            raise shutting_down()
        return self.source.health()

    async def drain(self, seconds: float) -> None:
        """Let open requests run for that long, and then end them with an error."""
        if not await self.limiter.empties_within(seconds):
            self.has_stopped = True
            self.source.refuse(shutting_down())
            await self.limiter.empties_within(GOODBYE_S)

    async def in_thread(self, body: Any, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """So that streams keep flowing. Large bodies take turns in one thread, and hold up no small one."""
        lane = self._heavy_lane if is_heavy(body) else None
        return await asyncio.get_running_loop().run_in_executor(
            lane, copy_context().run, partial(work, *arguments)
        )

    async def accept(
        self,
        kind: type[_Request],
        endpoint: Callable[[ServedModel, _Request, RequestContext], _Result],
        body: Any,
        context: RequestContext,
    ) -> tuple[_Result, list[str]]:
        """Validate a body and hand it to an endpoint. Also returns the paths of its unknown fields."""
        context = replace(context, arrived=asyncio.get_running_loop().time())
        set_request_id(request_id())  # A handle's call has none yet.
        request, unknown, remote = await self.in_thread(body, self._read, kind, body)
        if remote:
            urls = {param: link.url for param, link in remote.items()}
            files = await fetch_all(urls, self.model.settings.allowed_media_domains)
            for link, data in zip(remote.values(), files, strict=True):
                link.url = await asyncio.to_thread(as_data_url, data)
        result = await self.in_thread(body, endpoint, self.model, request, context)
        if unknown:
            names = [name if _FIELD_PATH.fullmatch(name) else "?" for name in unknown]
            logger.warning("Ignored unknown fields in a request: %s", ", ".join(names))
        return result, unknown

    def _read(self, kind: type[_Request], body: Any) -> tuple[_Request, list[str], dict[str, ImageLink]]:
        """The request, its unknown fields, and its images that have yet to be fetched."""
        request, unknown = parse(kind, body)
        self.model.check_name(request.model)
        if links := request.image_links():
            self.model.reader_of(list(links))  # Nothing is fetched for a request that has too many.
        remote = {param: link for param, link in links.items() if not is_data_url(link.url)}
        return request, unknown[:_MAX_NAMED_FIELDS], remote

    async def compile(self, handler: Handler) -> None:
        """Give the request its grammar, if it needs one, or raise for one that cannot be enforced."""
        reply = handler.reply
        constraint = handler.form.constraint
        if constraint is not None and reply.request.grammar is None:
            reply.request = replace(reply.request, grammar=await self.model.grammars.compile(constraint))

    def events(self, handler: Handler) -> Events:
        self.reply_memory.check(handler.size.expected_bytes)
        if resumed := handler.context.resumed:
            handler.reply.fingerprint = self._fingerprint_of(handler, resumed.fingerprint_digest)
        handler.reply.is_direct = handler.context.is_direct
        events = self._within_memory(handler)
        if handler.deadline_s is not None:
            handler.reply.deadline = handler.context.arrived + handler.deadline_s
            events = _by_deadline(events, handler.context.arrived, handler.deadline_s)
        return self._with_stats(handler, events)

    def _fingerprint_of(self, handler: Handler, digest: bytes) -> str:
        """That of the engines which can go on with a stream."""
        for fingerprint in self.source.fingerprints():
            if digest_of(handler.system_fingerprint(fingerprint).encode()) == digest:
                return fingerprint
        raise cannot_resume("is from a stream with another system_fingerprint", "fingerprint_changed")

    async def _within_memory(self, handler: Handler) -> Events:
        size = handler.size
        is_held = handler.keeps_stream or not handler.streamed
        num_bytes = size.expected_bytes if is_held else size.fixed_bytes
        num_tokens = 0
        async with self.reply_memory.reserved(handler.context.tenant, num_bytes) as grow_to:
            is_free = handler.form.constraint is None
            async with aclosing(
                self.source.events(handler.reply) if is_free else self._checked_events(handler)
            ) as events:
                async for deltas in events:
                    if is_held:
                        num_tokens += sum(len(delta.tokens) for delta in deltas)
                        grow_to(size.with_tokens(num_tokens))
                    yield deltas

    async def _with_stats(self, handler: Handler, events: Events) -> Events:
        set_request_id(handler.log_id)  # A background response runs in a task of its own.
        stats = RequestStats(handler, self.metrics)
        failure = None
        try:
            async with aclosing(events):
                async for deltas in events:
                    stats.note(deltas)
                    yield deltas
        except Exception as error:
            failure = error
            raise
        finally:
            stats.close(failure, self.model.settings.enable_log_requests)
            failure = None  # Its traceback holds this frame, and so the whole request.

    async def _checked_events(self, handler: Handler) -> Events:
        """A choice's finish is passed on only once its answer is known to match."""
        await self.compile(handler)
        reply = handler.reply
        said: list[list[Delta]] = [[] for _ in reply.request.choices]
        async with aclosing(self.source.events(reply)) as events:
            async for deltas in events:
                for index, delta in enumerate(deltas):
                    said[delta.choice].append(delta)
                    if delta.finish_reason in (None, "length", "abort") or delta.is_cut:
                        continue
                    try:
                        await check_reply(self.model.grammars, handler, join(said[delta.choice]))
                    except RequestError:
                        yield deltas[:index]
                        raise
                    said[delta.choice].clear()
                yield deltas


async def _by_deadline(events: Events, arrived: float, seconds: float) -> Events:
    async with aclosing(events):
        while True:
            try:
                async with asyncio.timeout_at(arrived + seconds):
                    deltas = await anext(events, None)
            except TimeoutError:
                problem = f"the request passed its deadline of {seconds:g} s"
                raise RequestError(problem, status=504, code="deadline_exceeded") from None
            if deltas is None:
                return
            yield deltas


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed unexpectedly\n%s", frames_of(error))
    return RequestError(
        f"internal error ({type(error).__name__}); the server's log has the details", status=500
    )
