"""The exporter behind /metrics."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from seriatim.cluster.api.common.service import Service
from seriatim.cluster.client.routing.router import EngineRouter
from seriatim.cluster.metrics.console import log_throughput
from seriatim.cluster.metrics.incidents import Incidents
from seriatim.cluster.metrics.ledger import REPORT_S, Series, Tally
from seriatim.cluster.protocol.errors import RequestError, brief
from seriatim.cluster.protocol.outcome import EngineStatus
from seriatim.cluster.runtime.background import Background
from seriatim.cluster.runtime.timeouts import answer_to

_ENGINE_WAIT_S = 0.5  # An engine that takes longer is shown as it last was.
_LEDGER_WAIT_S = 5


class Exporter:
    """Gathers the counts of every ingress replica and the state of every engine.

    Make it outside any request. `ledger` is a MetricsLedger's handle, or None for a lone ingress.
    """

    def __init__(
        self, name: str, service: Service, router: EngineRouter, incidents: Incidents, ledger: Any
    ) -> None:
        self._name = name
        self._service = service
        self._metrics = service.metrics
        self._router = router
        self._incidents = incidents
        self._ledger = ledger
        self._version = version("seriatim")
        self._background = Background()
        self._turn = asyncio.Lock()  # Or a report could overtake an older one, and a sum would fall.
        self._background.start(self._run())
        if not service.model.settings.disable_log_stats:
            self._background.start(log_throughput(self._metrics, self._statuses))

    def _statuses(self) -> list[EngineStatus]:
        return [each.status for each in self._router.replicas.values() if each.status and each.is_ready]

    async def _run(self) -> None:
        while True:
            self._follow_engines()
            self._service.refusals.flush()
            await self.report()
            await asyncio.sleep(REPORT_S)

    def _follow_engines(self) -> None:
        self._metrics.follow(self._router.replicas, asyncio.get_running_loop().time())

    async def report(self) -> None:
        if self._ledger is not None:
            with suppress(RequestError):  # The next says it all again.
                await self._tell("report")

    async def _tell(self, method: str) -> Any:
        call = None
        try:
            async with asyncio.timeout(_LEDGER_WAIT_S), self._turn:
                call = getattr(self._ledger, method).remote(self._name, self._tally())
                return await answer_to(call)
        except Exception as error:
            if call is not None:
                call.cancel()
            raise RequestError(f"the metrics ledger did not answer ({brief(error)})", status=503) from None

    async def scrape(self) -> bytes:
        await self._router.refresh(_ENGINE_WAIT_S)
        self._follow_engines()
        total: Tally = self._tally() if self._ledger is None else await self._tell("total")
        families = {each.name: Metric(each.name, each.documentation, each.type) for each in self._own()}
        for series, value in total.items():
            # In an upgrade, another replica may count other things.
            if family := families.get(series.family):
                family.add_sample(series.name, dict(series.labels), value)
        return generate_latest(_Collected([*self._of_engines(), *families.values()]))

    def _tally(self) -> Tally:
        return {
            Series(family.name, each.name, tuple(each.labels.items()), family.type == "gauge"): each.value
            for family in self._own()
            for each in family.samples
            if not each.name.endswith("_created")
        }

    def _own(self) -> Iterator[Metric]:
        incidents = self._incidents
        yield from self._metrics.collect()
        yield self._family(
            "seriatim_failovers_total",
            "Requests sent to an engine again, after a failure or since theirs was leaving.",
            ({"cause": "failure"}, incidents.num_failovers),
            ({"cause": "move"}, incidents.num_moves),
        )
        yield self._family(
            "seriatim_reordered_chunks_total",
            "Chunks that overtook an earlier one, and were held for it.",
            ({}, incidents.num_reordered),
        )
        yield self._family(
            "seriatim_repeated_chunks_total",
            "Chunks with tokens that had come already, which were compared and dropped.",
            ({}, incidents.num_repeated),
        )
        yield self._family(
            "seriatim_open_requests",
            "Requests that an ingress replica has open.",
            ({"ingress": self._name}, self._service.limiter.num_requests),
        )

    def _of_engines(self) -> Iterator[Metric]:
        settings = self._service.model.settings
        replicas = self._router.replicas.values()
        ready, unready = self._router.readiness()
        heard = [({"engine": each.name}, each.status) for each in replicas if each.status and each.is_ready]
        cache = {
            "block_size": str(settings.block_size),
            "enable_prefix_caching": str(settings.enable_prefix_caching),
            "gpu_memory_utilization": str(settings.gpu_memory_utilization),
        }
        yield self._family(
            "seriatim_engines",
            "Engines that Serve lists as running.",
            ({"state": "ready"}, ready),
            ({"state": "unready"}, unready),
        )
        yield self._family(
            "seriatim_engines_wanted",
            "The fewest engines that the settings ask for.",
            ({}, settings.min_engines),
        )
        yield self._family(
            "seriatim_engine_info",
            "Engines with the same fingerprint give the same bytes.",
            *((labels | self._identity(status.fingerprint), 1) for labels, status in heard),
        )
        yield self._family(
            "vllm:cache_config_info",
            "The KV cache's settings.",
            *((labels | cache | {"num_gpu_blocks": str(status.num_blocks)}, 1) for labels, status in heard),
        )
        for name, meaning, field in (
            ("num_requests_running", "Sequences in the running batch.", "num_running"),
            ("num_requests_waiting", "Sequences that wait to join it.", "num_waiting"),
            ("kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", "cache_usage"),
            (
                "num_preemptions_total",
                "Sequences that were taken out of the batch, to be computed again.",
                "num_preemptions",
            ),
            ("spec_decode_num_drafts_total", "Drafts that a pass has checked.", "num_drafts"),
            ("spec_decode_num_draft_tokens_total", "The tokens in those drafts.", "num_drafted"),
            ("spec_decode_num_accepted_tokens_total", "Those of them that saved a pass.", "num_accepted"),
        ):
            rows = ((labels, getattr(status, field)) for labels, status in heard)
            yield self._family(f"vllm:{name}", meaning, *rows)

    def _identity(self, of_engine: str) -> dict[str, str]:
        return {"fingerprint": self._service.model.system_fingerprint(of_engine), "version": self._version}

    def _family(self, name: str, meaning: str, *rows: tuple[dict[str, str], float]) -> Metric:
        family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning)
        for labels, value in rows:
            family.add_sample(name, {"model_name": self._metrics.model_name, **labels}, value)
        return family


class _Collected:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
