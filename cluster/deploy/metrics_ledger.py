"""The MetricsLedger deployment. An application has one only if it has several ingress replicas."""

import asyncio

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.metrics.ledger import REPORT_S, Ledger, Tally
from seriatim.cluster.runtime.serve_internals import keep_replica_on_loopback, without_access_log


class MetricsLedger:
    """A Serve replica round a `Ledger`."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        """Serve awaits it. It takes the settings so that Serve replaces it along with the ingresses."""
        keep_replica_on_loopback()
        without_access_log()
        self._ledger = Ledger()
        self._all_heard_at: float | None = None

    async def report(self, ingress: str, tally: Tally) -> None:
        self._all_heard_at = self._all_heard_at or asyncio.get_running_loop().time() + 2 * REPORT_S
        self._ledger.report(ingress, tally)

    async def total(self, ingress: str, tally: Tally) -> Tally:
        """A new ledger first hears from every replica, or its sums would seem to have fallen."""
        await self.report(ingress, tally)
        await asyncio.sleep((self._all_heard_at or 0) - asyncio.get_running_loop().time())
        return self._ledger.total()

    async def check_health(self) -> None:
        self._ledger.tidy()
