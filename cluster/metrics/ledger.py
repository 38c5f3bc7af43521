"""The sum of several ingress replicas' counts, which does not fall when one of them is lost."""

import time
from collections.abc import Callable
from typing import NamedTuple

from seriatim.cluster.metrics.server_metrics import GONE_ENGINE_S

REPORT_S = 1
_STALE_S = 10 * REPORT_S


class Series(NamedTuple):
    """One Prometheus time series."""

    family: str
    name: str
    labels: tuple[tuple[str, str], ...]
    is_gauge: bool = False

    @property
    def engine(self) -> str | None:
        return dict(self.labels).get("engine")


Tally = dict[Series, float]


class Ledger:
    """Adds up the reports of ingress replicas.

    A report holds all that its replica has ever counted, so one that is lost or repeated does no harm.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._reports: dict[str, tuple[float, Tally]] = {}

    def report(self, ingress: str, tally: Tally) -> None:
        self._reports[ingress] = self._clock(), tally

    def total(self) -> Tally:
        total: Tally = {}
        for _, tally in self._reports.values():
            for series, value in tally.items():
                total[series] = total.get(series, 0) + value
        return total

    def tidy(self) -> None:
        """A silent replica's gauges go, and in time its counts for the engines that no other names."""
        now = self._clock()
        reports = self._reports
        if all(now - at <= _STALE_S for at, _ in reports.values()):
            return
        named = {each.engine for at, tally in reports.values() if now - at <= GONE_ENGINE_S for each in tally}
        for at, tally in reports.values():
            if now - at > _STALE_S:
                for series in [each for each in tally if each.is_gauge or each.engine not in named]:
                    del tally[series]
