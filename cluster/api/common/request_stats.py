"""One request's share of the metrics, and its line in the log."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from seriatim.cluster.api.common.handler import Handler
from seriatim.cluster.metrics.server_metrics import NO_ENGINE, ServerMetrics
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.text.pipeline import Delta


@dataclass(slots=True)
class _Timing:
    first: float
    last: float
    num_tokens: int = 0


class RequestStats:
    """Times and counts one request.

    It sees what the client is sent, so a token that a failover computes again counts once.
    """

    def __init__(self, handler: Handler, metrics: ServerMetrics) -> None:
        self._handler = handler
        self._reply = handler.reply
        self._metrics = metrics
        self._clock = asyncio.get_running_loop().time
        self._timings: dict[int, _Timing] = {}
        self._finishes: Counter[str] = Counter()
        self._num_prompt_tokens = self._num_cached_tokens = 0

    @property
    def _engine(self) -> str:
        return self._reply.engine or NO_ENGINE

    def note(self, deltas: list[Delta]) -> None:
        now = self._clock()
        series = self._metrics.series(self._engine)
        counts: dict[int, int] = {}
        for delta in deltas:
            counts[delta.choice] = counts.get(delta.choice, 0) + len(delta.tokens)
        for choice, count in counts.items():
            timing = self._timings.get(choice) or self._begin(choice, now)
            if count:
                if later := count - (not timing.num_tokens):
                    series["inter_token_latency_seconds"].observe_many((now - timing.last) / later, later)
                timing.last = now
                timing.num_tokens += count
        series["generation_tokens"].inc(sum(counts.values()))
        self._metrics.totals["output"] += sum(counts.values())
        for delta in deltas:
            if delta.finish_reason is not None:
                self._finish(delta.choice, "length" if delta.finish_reason == "length" else "stop", now)

    def _begin(self, choice: int, now: float) -> _Timing:
        series = self._metrics.series(self._engine)
        series["time_to_first_token_seconds"].observe(now - self._handler.context.arrived)
        if choice % self._handler.choices_per_prompt == 0:
            length = len(self._reply.request.choices[choice].prompt)
            cached = self._reply.num_cached_tokens[choice]
            series["prompt_tokens"].inc(length)
            series["prefix_cache_queries"].inc(length)
            series["prefix_cache_hits"].inc(cached)
            self._metrics.totals.update(prompt=length, cached=cached)
            self._num_prompt_tokens += length
            self._num_cached_tokens += cached
        timing = self._timings[choice] = _Timing(now, now)
        return timing

    def _finish(self, choice: int, reason: str, now: float) -> None:
        timing = self._timings[choice]
        decode_s = now - self._timings[choice].first
        observed = {
            "e2e_request_latency_seconds": now - self._handler.context.arrived,
            "request_decode_time_seconds": decode_s,
            "request_prompt_tokens": len(self._reply.request.choices[choice].prompt),
            "request_generation_tokens": timing.num_tokens,
        }
        if timing.num_tokens > 1:
            observed["request_time_per_output_token_seconds"] = decode_s / (timing.num_tokens - 1)
        if waits := self._reply.waits.get(choice):
            observed["request_queue_time_seconds"] = waits.queue_s
            observed["request_prefill_time_seconds"] = waits.prefill_s
            observed["request_inference_time_seconds"] = waits.prefill_s + decode_s
        series = self._metrics.series(self._engine)
        for name, value in observed.items():
            series[name].observe(value)
        self._metrics.count_finishes(self._engine, reason)
        self._finishes[reason] += 1

    def close(self, error: Exception | None, is_logged: bool) -> None:
        """Open choices have failed, or their client has left. A failure of ours is always logged."""
        if num_open := len(self._reply.request.choices) - self._finishes.total():
            self._metrics.series(self._engine)
            self._metrics.count_finishes(self._engine, reason := "error" if error else "abort", num_open)
            self._finishes[reason] += num_open
        failure = error if isinstance(error, RequestError) else RequestError("an internal error", status=500)
        if check := {"integrity_failure": "chunks", "invalid_output": "constraint"}.get(failure.code or ""):
            self._metrics.count_integrity_failures(check)
        if error and failure.status >= 500:
            # A message that names a field may quote it, or the answer.
            cause = f"{failure.param}: {failure.code}" if failure.param else failure.message
            logger.error("%s, with %d: %s", self._summary(), failure.status, cause)
        elif is_logged:
            logger.info("%s", self._summary())

    def _summary(self) -> str:
        arrived = self._handler.context.arrived
        timings = self._timings.values()
        fields = {
            "finish": ",".join(sorted(self._finishes)),
            "engine": self._engine,
            "prompt_tokens": self._num_prompt_tokens,
            "cached_tokens": self._num_cached_tokens,
            "output_tokens": sum(timing.num_tokens for timing in timings),
            "first_token_s": f"{min(timing.first for timing in timings) - arrived:.3f}" if timings else "-",
            "total_s": f"{self._clock() - arrived:.3f}",
        }
        return f"{self._reply.request.request_id} ended: " + " ".join(f"{k}={v}" for k, v in fields.items())
