"""The endpoints, apart from how they are reached. HTTP routes and handle methods both come here."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from seriatim.cluster.api.fields import ModelRequest
from seriatim.cluster.api.parsing import parse
from seriatim.cluster.api.served_model import ServedModel
from seriatim.cluster.api.view import Events, View
from seriatim.cluster.errors import RequestError
from seriatim.cluster.grammar.constraint import Constraint
from seriatim.cluster.log import logger
from seriatim.cluster.text.pipeline import Token
from seriatim.cluster.text.reply import Reply

_Request = TypeVar("_Request", bound=ModelRequest)
_Result = TypeVar("_Result")
_MAX_NAMED_FIELDS = 16


class TokenSource(Protocol):
    def events(self, reply: Reply) -> Events:
        """Run the reply's request. It raises RequestError or ends with every choice finished."""

    async def failure(self) -> str | None:
        """Why a request could not be answered now, if it could not."""


class Service:
    def __init__(self, model: ServedModel, source: TokenSource) -> None:
        self.model, self.source = model, source

    async def accept(
        self, kind: type[_Request], endpoint: Callable[[ServedModel, _Request], _Result], body: Any
    ) -> tuple[_Result, list[str]]:
        """Validate a body and hand it to an endpoint. Also returns the paths of its unknown fields."""

        def work() -> tuple[_Result, list[str]]:
            request, unknown = parse(kind, body)
            self.model.check_name(request.model)
            return endpoint(self.model, request), unknown[:_MAX_NAMED_FIELDS]

        result, unknown = await asyncio.to_thread(work)  # Streams keep flowing while a prompt is tokenised.
        if unknown:
            logger.warning("Ignored unknown fields in a request: %r", unknown)
        return result, unknown

    def events(self, view: View) -> Events:
        if view.constraint is None:
            return self.source.events(view.reply)
        return self._constrained_events(view.reply, view.constraint)

    async def _constrained_events(self, reply: Reply, constraint: Constraint) -> Events:
        """A choice's finish is passed on only once its answer is known to match."""
        grammar = await self.model.grammars.compile(constraint)
        reply.request = replace(reply.request, grammar=grammar)
        answers: list[list[Token]] = [[] for _ in reply.request.choices]
        async with aclosing(self.source.events(reply)) as events:
            async for deltas in events:
                for index, delta in enumerate(deltas):
                    answers[delta.choice] += delta.tokens
                    if delta.finish_reason != "stop" or isinstance(delta.stop_reason, str):
                        continue
                    tokens = answers[delta.choice]
                    text = b"".join(token.piece for token in tokens[:-1]).decode(errors="replace")
                    ids = [token.record.token_id for token in tokens]
                    try:
                        await self.model.grammars.check(constraint, grammar, text, ids)
                    except RequestError as error:
                        logger.error("%s failed its check: %r", reply.request.request_id, error.message)
                        yield deltas[:index]
                        raise
                yield deltas
