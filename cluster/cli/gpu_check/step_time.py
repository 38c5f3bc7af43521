"""Whole steps of the whole model, scheduler and sampler included, beside the time that their bytes take."""

import time
import warnings
from collections.abc import Callable

import torch

from seriatim.cluster.cli.gpu_check.engine import has_room, running, start
from seriatim.cluster.cli.gpu_check.models import MODELS, scaled, step_bytes
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.cluster.cli.gpu_check.workloads import (
    SAMPLING,
    SATURATED,
    Workload,
    saturating_requests,
    workloads,
)
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.config.cache import AttentionCache
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.timing import bytes_per_microsecond
from seriatim.workers.protocol.sampling_params import SamplingParams

_TARGETS = {
    MODELS["qwen3-8b"]: "The target on an H100 is 7.0 ms a step with 4 streams.",
    MODELS["gpt-oss-20b"]: "The target on an H100 is 9,000 output tokens a second when saturated.",
}
_PREFILLS = 2


def _step_ms(step: Callable[[], object], count: int) -> tuple[float, int]:
    """And how often the host waited for the whole stream, which it should never do."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step()
        torch.cuda.set_sync_debug_mode("warn")
        started = time.perf_counter()
        for _ in range(count):
            step()
        took = time.perf_counter() - started
        torch.cuda.set_sync_debug_mode("default")
    return 1000 * took / count, sum("called a synchronizing" in str(each.message) for each in caught)


def _host_ms(step: Callable[[], object], count: int) -> float:
    """With the GPU idle before each, a step waits for nothing, and its time is the host's own."""
    took = 0.0
    for _ in range(count):
        torch.cuda.synchronize()
        started = time.perf_counter()
        step()
        took += time.perf_counter() - started
    return 1000 * took / count


def _read_bytes(config: WorkerConfig, workload: Workload) -> float:
    spec = config.spec
    values = 4 * spec.values_per_state  # In float32, read and written.
    for cache in spec.caches[: spec.num_layers]:
        if isinstance(cache, AttentionCache):
            seen = min(workload.context, cache.window or workload.context)
            values += seen * cache.values_per_token(cache.num_kv_heads or spec.num_kv_heads)
    return (
        step_bytes(spec, workload.streams + workload.prompt)
        + workload.streams * values * config.element_bytes
    )


def _time(engine: LocalEngine, workload: Workload, mode: str, bandwidth: float, report: Report) -> None:
    config = engine.runner.config
    count = scaled(config.spec, 48) if workload.streams else _PREFILLS
    if not has_room(engine, workload, 2 * count):
        report.note(f"Not run, since the cache is too small: {workload}.")
        return
    with report.attempt(f"{workload}, {mode}"):
        with running(engine, workload) as step:
            step_ms, stalls = _step_ms(step, count)
            host_ms = _host_ms(step, count // 3) if workload.streams else None
        report.row(
            workload=str(workload),
            mode=mode,
            ms=step_ms,
            host_ms=host_ms,
            reading_its_bytes_ms=_read_bytes(config, workload) / bandwidth / 1000,
            tokens_a_second=1000 * (workload.streams + workload.prompt) / step_ms,
        )
        if stalls:
            report.fail(f"the host waited for the whole stream {stalls} times in {count} steps")


def _saturate(engine: LocalEngine, report: Report) -> None:
    requests = saturating_requests(engine.runner.config.spec)
    choices = tuple(Choice(prompt, SamplingParams(output, **SAMPLING)) for prompt, output in requests)
    started = time.perf_counter()
    logs = engine.generate([EngineRequest("saturated", choices)])["saturated"]
    rate = sum(map(len, logs)) / (time.perf_counter() - started)
    report.row(
        workload=SATURATED,
        mode="graphs",
        ms=1000 / rate,
        host_ms=None,
        reading_its_bytes_ms=None,
        tokens_a_second=rate,
    )


def run(spec: ModelSpec, report: Report) -> None:
    """A missed target is no failure."""
    bandwidth = bytes_per_microsecond(Gpu(torch.bfloat16))
    report.note(f"A copy moves {bandwidth / 1e6:.2f} TB/s. {_TARGETS.get(spec, '')}".strip())
    started = time.monotonic()
    startup = start(spec, report)
    runner = startup.runner
    report.note(
        f"The engine started in {time.monotonic() - started:.0f} s, on {startup.description}, "
        f"with up to {runner.config.max_num_batched_tokens} tokens a step."
    )
    engine = LocalEngine(runner, prefix_caching=False)
    headline, *others = workloads(spec)
    _time(engine, headline, "graphs", bandwidth, report)
    with report.attempt(SATURATED):
        _saturate(engine, report)
    for workload in others:
        _time(engine, workload, "graphs", bandwidth, report)

    runner.allocate_cache(runner.num_blocks, graphs=False)
    engine = LocalEngine(runner, prefix_caching=False)
    for workload in [headline, *(each for each in others if each.streams and each.prompt)]:
        _time(engine, workload, "eager", bandwidth, report)
