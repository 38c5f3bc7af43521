"""One ingress replica's counts of its requests. Where vLLM has the same count, its name and buckets stand."""

import collections
from bisect import bisect_left
from collections.abc import Collection, Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric

NO_ENGINE = "none"
GONE_ENGINE_S = 900  # How long the series of an engine outlast it, so that its last counts are scraped.
_FINISH_REASONS = ("stop", "length", "abort", "error")
_STATUSES = (200, 400, 401, 404, 408, 409, 413, 429, 500, 503, 504)

_TOKEN_S = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_FIRST_TOKEN_S = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, *_TOKEN_S[9:], 160, 640, 2560]
_REQUEST_S = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]

_COUNTERS = {
    "prompt_tokens": "Prompt tokens, as usage counts them.",
    "generation_tokens": "Output tokens, as usage counts them.",
    "prefix_cache_queries": "Prompt tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that came from the prefix cache.",
}
# Each choice is one observation. No buckets means those for a number of tokens.
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From a request's arrival to a choice's first token.", _FIRST_TOKEN_S),
    "inter_token_latency_seconds": ("Between a choice's tokens. A group shares its wait.", _TOKEN_S),
    "request_time_per_output_token_seconds": ("A choice's mean time between tokens.", _TOKEN_S),
    "e2e_request_latency_seconds": ("From a request's arrival to a choice's end.", _REQUEST_S),
    "request_queue_time_seconds": ("From reaching an engine to being scheduled.", _REQUEST_S),
    "request_prefill_time_seconds": ("From being scheduled to the first token.", _REQUEST_S),
    "request_decode_time_seconds": ("From the first token to the last.", _REQUEST_S),
    "request_inference_time_seconds": ("From being scheduled to the last token.", _REQUEST_S),
    "request_prompt_tokens": ("The length of a choice's prompt.", None),
    "request_generation_tokens": ("The length of a choice's output.", None),
}


class _Histogram(Histogram):
    def observe_many(self, amount: float, times: int) -> None:
        """`observe` that many times, at the cost of one."""
        self._sum.inc(amount * times)
        self._buckets[bisect_left(self._upper_bounds, amount)].inc(times)


class ServerMetrics:
    """The Prometheus counters and histograms of one ingress replica.

    Every series exists before its first count, which would otherwise not show as an increase.
    """

    def __init__(self, model_name: str, max_model_len: int) -> None:
        self.model_name = model_name
        self._registry = CollectorRegistry()
        lengths = [n for power in range(10) for lead in (1, 2, 5) if (n := lead * 10**power) <= max_model_len]
        self._by_engine: dict[str, Any] = {
            name: self._counter(f"vllm:{name}", meaning, "engine") for name, meaning in _COUNTERS.items()
        }
        for name, (meaning, buckets) in _HISTOGRAMS.items():
            labels = ("model_name", "engine")
            self._by_engine[name] = _Histogram(
                f"vllm:{name}", meaning, labels, buckets=buckets or lengths, registry=self._registry
            )
        self._finishes = self._counter(
            "vllm:request_success", "Choices that have ended.", "engine", "finished_reason"
        )
        self._responses = self._counter("seriatim_http_responses", "Replies, by their status.", "status")
        self._integrity = self._counter(
            "seriatim_integrity_failures", "Requests ended since their output could not be trusted.", "check"
        )
        self.totals = collections.Counter[str]()  # Tokens, over all engines: prompt, cached and output.
        self._series: dict[str, dict[str, Any]] = {}
        self._gone_since: dict[str, float] = {}
        for reason in _FINISH_REASONS:
            self.count_finishes(NO_ENGINE, reason, 0)
        for status in _STATUSES:
            self.count_responses(status, 0)
        for check in ("chunks", "constraint"):
            self.count_integrity_failures(check, 0)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, ("model_name", *labels), registry=self._registry)

    def series(self, engine: str) -> dict[str, Any]:
        """Its counters and histograms, by their names after vllm:."""
        if engine not in self._series:
            self._series[engine] = {
                name: family.labels(self.model_name, engine) for name, family in self._by_engine.items()
            }
            for reason in _FINISH_REASONS:
                self.count_finishes(engine, reason, 0)
        return self._series[engine]

    def count_finishes(self, engine: str, reason: str, count: int = 1) -> None:
        self._finishes.labels(self.model_name, engine, reason).inc(count)

    def count_responses(self, status: int, count: int = 1) -> None:
        self._responses.labels(self.model_name, status).inc(count)

    def count_integrity_failures(self, check: str, count: int = 1) -> None:
        self._integrity.labels(self.model_name, check).inc(count)

    def follow(self, engines: Collection[str], now: float) -> None:
        """Have series for these, and drop those of engines that went long ago."""
        for engine in engines:
            self.series(engine)
        gone = self._series.keys() - {NO_ENGINE, *engines}
        self._gone_since = {engine: self._gone_since.get(engine, now) for engine in gone}
        for engine, since in self._gone_since.items():
            if now - since > GONE_ENGINE_S:
                del self._series[engine]
                for family in self._by_engine.values():
                    family.remove(self.model_name, engine)
                for reason in _FINISH_REASONS:
                    self._finishes.remove(self.model_name, engine, reason)

    def collect(self) -> Iterable[Metric]:
        return self._registry.collect()
