"""Sums up a benchmark's timings."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from seriatim.cluster.cli.bench.client import Timing

_LATENCIES = {
    "first_token_ms": "time to first token",
    "between_tokens_ms": "time between tokens",
    "per_token_ms": "time per later token",
    "request_ms": "whole request",
}


def summarise(timings: Sequence[Timing]) -> dict[str, Any]:
    """Failed requests count towards the duration, and towards nothing else."""
    good = [timing for timing in timings if timing.error is None]
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    inputs = sum(t.input_tokens for t in good)
    outputs = sum(t.output_tokens for t in good)
    long = [timing for timing in good if timing.output_tokens > 1]
    return {
        "version": 1,
        "requests": len(timings),
        "failed": len(timings) - len(good),
        "errors": sorted({timing.error for timing in timings if timing.error is not None})[:5],
        "seconds": seconds,
        "input_tokens": inputs,
        "cached_tokens": sum(timing.cached_tokens for timing in good),
        "output_tokens": outputs,
        "output_tokens_per_s": outputs / seconds,
        "total_tokens_per_s": (inputs + outputs) / seconds,
        "first_token_ms": _spread([timing.arrivals[0] - timing.sent for timing in good]),
        "between_tokens_ms": _spread([b - a for timing in long for a, b in pairwise(timing.arrivals)]),
        "per_token_ms": _spread([(t.arrivals[-1] - t.arrivals[0]) / (t.output_tokens - 1) for t in long]),
        "request_ms": _spread([timing.ended - timing.sent for timing in good]),
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = 1000 * np.array(seconds)
    return {
        "mean": float(values.mean()),
        **{f"p{p}": float(np.percentile(values, p)) for p in (50, 90, 95, 99)},
    }


def as_text(report: dict[str, Any]) -> str:
    lines = [
        "requests     {requests} in {seconds:.2f} s, {failed} failed".format(**report),
        "tokens       {input_tokens} in ({cached_tokens} cached), {output_tokens} out".format(**report),
        "throughput   {total_tokens_per_s:.1f} tokens/s in all, {output_tokens_per_s:.1f} out".format(
            **report
        ),
    ]
    if report["request_ms"]:
        lines += ["", f"{'milliseconds':<22}{'mean':>10}{'p50':>10}{'p90':>10}{'p95':>10}{'p99':>10}"]
    for key, label in _LATENCIES.items():
        if report[key]:
            lines.append(f"{label:<22}" + "".join(f"{value:>10.1f}" for value in report[key].values()))
    return "\n".join(lines + [f"error: {error}" for error in report["errors"]])
