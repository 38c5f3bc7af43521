"""Whole steps of the whole model, scheduler and sampler included, beside the time that their bytes take."""

import gc
import random
import time
import warnings

import torch
from gpu_sections.ranks import ALONE
from gpu_sections.shapes import MODELS, SeededWeights, scaled, step_bytes, worker_config
from gpu_sections.timing import bytes_per_microsecond

from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.engine.request import Choice, EngineRequest
from seriatim.workers.cache_size import block_bytes
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.models.spec import ModelSpec
from seriatim.workers.params import SamplingParams
from seriatim.workers.startup import GpuStartup

_TARGETS = {
    MODELS["qwen3-8b"]: "The target on an H100 is 7.0 ms a step with 4 streams.",
    MODELS["gpt-oss-20b"]: "The target on an H100 is 9,000 output tokens a second when saturated.",
}


def _measure(engine: LocalEngine, streams: int, prompt: int, steps: int) -> tuple[float, float, float, int]:
    """Prompt tokens a second, milliseconds a decode step, the mean context then, and the host's stalls."""
    config, scheduler, draw = engine.runner.config, engine.scheduler, random.Random(streams)
    params = SamplingParams(config.max_model_len - prompt, temperature=0.6, top_k=20, top_p=0.95)
    prompts = (tuple(draw.choices(range(config.spec.vocab_size), k=prompt)) for _ in range(streams))
    scheduler.add(EngineRequest("timed", tuple(Choice(tokens, params) for tokens in prompts)))
    started = time.perf_counter()
    while scheduler.waiting or not all(sequence.num_records for sequence in scheduler.running.values()):
        engine.step()
    prefill_s = time.perf_counter() - started
    engine.step()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        started = time.perf_counter()
        for _ in range(steps):
            engine.step()
        step_ms = 1000 * (time.perf_counter() - started) / steps
        torch.cuda.set_sync_debug_mode("default")
    if len(scheduler.running) < streams or scheduler.num_preemptions:
        raise RuntimeError("a stream ended or was preempted, so the time is void")
    context = sum(sequence.num_computed for sequence in scheduler.running.values()) / streams - steps / 2
    scheduler.abort("timed")
    engine.generate([])
    stalls = sum("called a synchronizing" in str(warning.message) for warning in caught)
    return streams * prompt / prefill_s, step_ms, context, stalls


def _saturated(engine: LocalEngine) -> str:
    """Twice as many requests as seats, of mixed lengths, so that prompts and outputs share steps."""
    config, draw = engine.runner.config, random.Random(0)
    count, (most,) = 2 * config.max_num_seqs, scaled(config.spec, 512)
    choices = tuple(
        Choice(
            tuple(draw.choices(range(config.spec.vocab_size), k=draw.randint(1, most))),
            SamplingParams(draw.randint(1, most), temperature=1.0),
        )
        for _ in range(count)
    )
    started = time.perf_counter()
    tokens = sum(map(len, engine.generate([EngineRequest("saturated", choices)])["saturated"]))
    rate = tokens / (time.perf_counter() - started)
    return f"Saturated: {rate:,.0f} output tokens/s, over {count} requests of 1 to {most} tokens in and out."


def _report(spec: ModelSpec, graphs: bool, bandwidth: float, notes: list[str]) -> bool:
    counts, (prompt,), (steps,) = scaled(spec, 1, 4, 32, 256), scaled(spec, 1024), scaled(spec, 64)
    config = worker_config(
        spec,
        cuda_graphs=graphs,
        max_model_len=min(spec.max_positions, 4096),
        max_num_seqs=counts[-1],
        max_num_batched_tokens=scaled(spec, 2048)[0],
    )
    startup = GpuStartup(config, ALONE, weights=SeededWeights(config))
    startup.allocate_cache(startup.count_blocks())
    engine, stalled = LocalEngine(startup.runner, prefix_caching=False), False
    room, token_bytes = (
        engine.scheduler.pool.num_blocks * config.block_size,
        block_bytes(config, spec.num_kv_heads) / config.block_size,
    )
    for streams in counts if graphs else counts[1:2]:
        if streams * (prompt + steps + streams + 2 * (spec.window or 0)) > room:
            print(f"| {streams} | not run: the cache holds {room:,} tokens |")
            continue
        prefill, step_ms, context, stalls = _measure(engine, streams, prompt, steps)
        seen = sum(min(context, window or context) for window in spec.windows) / spec.num_caches
        floor_ms = (step_bytes(spec, streams) + streams * seen * token_bytes) / bandwidth / 1000
        times = f"{step_ms:.2f} | {floor_ms:.2f} | {step_ms / floor_ms:.2f}×"
        cells = f"{context:.0f} | {times} | {prefill:,.0f} | {stalls}"
        print(f"| {streams} | {'graphs' if graphs else 'eager'} | {cells} |")
        stalled |= stalls > 0
    if graphs:
        notes.append(_saturated(engine))
    return not stalled


def run(spec: ModelSpec) -> bool:
    """It fails if a step makes the host wait for the whole stream. A missed target is no failure."""
    bandwidth, passed, notes = bytes_per_microsecond(Gpu(torch.bfloat16)), True, []
    print(f"A copy moves {bandwidth / 1e6:.2f} TB/s. {_TARGETS.get(spec, '')}\n")
    print(
        "| streams | mode | context | step, ms | floor, ms | over the floor | prompt tokens/s | host syncs |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for graphs in (True, False):
        gc.collect()
        torch.cuda.empty_cache()
        passed &= _report(spec, graphs, bandwidth, notes)
    print("", *notes, sep="\n")
    return passed
