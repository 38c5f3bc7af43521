"""What the log says while requests are served: a line of throughput, and a line for each refusal."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable

from seriatim.cluster.metrics.server_metrics import ServerMetrics
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.outcome import EngineStatus
from seriatim.cluster.runtime.log import logger

PERIOD_S = 10
MOST_REFUSAL_LINES = 50  # In a period. A flood of them must not become the server's main work.


class RefusalLog:
    """Logs refused requests.

    An error's message may quote the request, so a line has only its status, code and field.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._since = clock()
        self._count = 0

    def note(self, error: RequestError, route: str) -> None:
        self.flush()
        self._count += 1
        if self._count <= MOST_REFUSAL_LINES:
            # Past its first name, a field's path can hold a key that the user wrote.
            field = re.match(r"[a-z_]{1,40}(\[\d+\])?", error.param or "")
            cause = " in ".join(filter(None, (error.code, field and field[0])))
            logger.warning("Refused %s with %d%s", route, error.status, f": {cause}" if cause else "")

    def flush(self) -> None:
        if self._clock() - self._since >= PERIOD_S:
            if self._count > MOST_REFUSAL_LINES:
                logger.warning("Refused %d more requests", self._count - MOST_REFUSAL_LINES)
            self._since = self._clock()
            self._count = 0


async def log_throughput(metrics: ServerMetrics, engines: Callable[[], Iterable[EngineStatus]]) -> None:
    """For ever, and only for a period in which there was work. Tokens are those of this ingress replica."""
    before = metrics.totals.copy()
    since = time.monotonic()
    while True:
        await asyncio.sleep(PERIOD_S)
        counts = metrics.totals - before
        seconds = time.monotonic() - since
        before = metrics.totals.copy()
        since += seconds
        statuses = list(engines())
        running = sum(each.num_running for each in statuses)
        if counts or running:
            logger.info(
                "Prompt: %.1f tokens/s, %.0f%% of them cached. Output: %.1f tokens/s. "
                "Sequences: %d running, %d waiting. KV cache: %.1f%% used",
                counts["prompt"] / seconds,
                100 * counts["cached"] / max(1, counts["prompt"]),
                counts["output"] / seconds,
                running,
                sum(each.num_waiting for each in statuses),
                100 * max((each.cache_usage for each in statuses), default=0),
            )
