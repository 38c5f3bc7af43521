"""The same-bytes matrix, on four of the model's layers: every layout against a plain engine."""

import dataclasses
import gc
import random
import traceback
from typing import Any

import torch
from gpu_sections.ranks import ALONE, on_ranks
from gpu_sections.shapes import SeededWeights, scaled, worker_config

from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.engine.request import Choice, EngineRequest
from seriatim.workers.models.spec import ModelSpec
from seriatim.workers.params import SamplingParams
from seriatim.workers.startup import GpuStartup, Group

_PLAIN = {"cuda_graphs": False, "max_num_seqs": 1, "depth": 1, "max_passes": 1, "prefix_caching": False}
_LAYOUTS: dict[str, dict[str, Any]] = {
    "graphs": {},
    "eager": {"cuda_graphs": False},
    "chunks of 37, blocks of 5": {"max_num_batched_tokens": 37, "block_size": 5},
    "preemption": {"preempt": True},
    "float16, graphs": {"dtype": "float16"},
    "2 ranks on one GPU": {"ranks": 2, "gpus_per_worker": 0.5},
    "4 ranks on one GPU": {"ranks": 4, "gpus_per_worker": 0.25},
    "2 GPUs over NCCL, graphs": {"ranks": 2},
    "4 GPUs over NCCL, graphs": {"ranks": 4},
    "3 ranks on one GPU, experts spread": {"ranks": 3, "gpus_per_worker": 0.33, "expert_parallel": True},
    "4 ranks on one GPU, experts spread": {"ranks": 4, "gpus_per_worker": 0.25, "expert_parallel": True},
    "2 GPUs over NCCL, graphs, experts spread": {"ranks": 2, "expert_parallel": True},
    "4 GPUs over NCCL, graphs, experts spread": {"ranks": 4, "expert_parallel": True},
}
_SAMPLERS: list[dict[str, Any]] = [
    {},
    {"temperature": 1.0, "prompt_logprobs": 2},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 1.0, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": ((7, 9.0),)},
    {
        "temperature": 1.0,
        "allowed_token_ids": (1, 2, 3, 4),
        "stop_token_ids": frozenset({1}),
        "min_tokens": 2,
    },
]


def _requests(spec: ModelSpec, sizes: list[int], name: str) -> list[EngineRequest]:
    """Prompts are prefixes of one text, so they meet in the cache."""
    text, (output,) = random.Random(0).choices(range(spec.vocab_size), k=max(sizes)), scaled(spec, 12)
    return [
        EngineRequest(
            f"{name} {index}",
            (
                Choice(
                    tuple(text[:size]), SamplingParams(output, seed=index, logprobs=3, **_SAMPLERS[index % 5])
                ),
            ),
        )
        for index, size in enumerate(sizes)
    ]


def _answers(group: Group, spec: ModelSpec, layout: dict[str, Any]) -> list[dict[str, str]]:
    """The replies when sent cold in a crowd, then warm and alone. A float's text keeps its every bit."""
    layout = {"max_num_seqs": scaled(spec, 32)[0], "max_num_batched_tokens": scaled(spec, 2048)[0], **layout}
    options = {"depth": 2, "max_passes": 4, "prefix_caching": True}
    options = {key: layout.pop(key, value) for key, value in options.items()}
    crowded, preempt = layout.get("gpus_per_worker", 1) < 1, layout.pop("preempt", False)
    config = worker_config(spec, max_model_len=min(spec.max_positions, 2048), num_blocks=2048, **layout)
    startup = GpuStartup(config, group, 0 if crowded else group.rank, crowded, SeededWeights(config))
    startup.allocate_cache(startup.count_blocks())
    engine = LocalEngine(startup.runner, **options)
    for cache in startup.runner.caches:
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    if preempt:
        _preempt_often(engine)

    requests = _requests(spec, scaled(spec, 1, 70, 505, 1100, 1530), "probe")
    crowd = _requests(
        spec, scaled(spec, *range(2, 400, 17))[:: 1 if config.max_num_seqs > 1 else 99], "crowd"
    )
    together = engine.generate([*crowd[::2], *requests, *crowd[1::2]])
    alone = {name: log for request in requests for name, log in engine.generate([request]).items()}
    if any(record.failure for (log,) in alone.values() for record in log):
        raise RuntimeError("a request failed, so the comparison would prove nothing")
    if preempt and not engine.scheduler.num_preemptions:
        raise RuntimeError("nothing was preempted")
    return [{name: repr(logs[name]) for name in alone} for logs in (together, alone)]


def _preempt_often(engine: LocalEngine) -> None:
    step, seen = engine.step, dict[int, int]()

    def step_and_preempt() -> Any:
        progress = step()
        for sequence in list(engine.scheduler.running.values()):
            if sequence.num_records >= seen.get(sequence.number, 0) + 3:
                seen[sequence.number] = sequence.num_records
                engine.scheduler.preempt(sequence)
        return progress

    engine.step = step_and_preempt


def _run_layout(spec: ModelSpec, ranks: int = 1, **layout: Any) -> list[dict[str, str]]:
    gc.collect()  # The last layout's model must leave the GPU.
    torch.cuda.empty_cache()
    by_rank = on_ranks(ranks, _answers, spec, layout) if ranks > 1 else [_answers(ALONE, spec, layout)]
    return [replies for answers in by_rank for replies in answers]


def run(spec: ModelSpec) -> bool:
    spec = dataclasses.replace(spec, num_layers=min(spec.num_layers, 4))
    plain = {"bfloat16": _answers(ALONE, spec, _PLAIN)[0]}
    print("| layout | result |\n|---|---|")
    passed = True
    for name, layout in _LAYOUTS.items():
        if layout.get("expert_parallel") and not spec.experts:
            continue
        if layout.get("ranks", 1) * layout.get("gpus_per_worker", 1) > torch.cuda.device_count():
            print(f"| {name} | not run: too few GPUs |")
            continue
        try:
            if (dtype := layout.get("dtype", "bfloat16")) not in plain:
                plain[dtype] = _run_layout(spec, **_PLAIN, dtype=dtype)[0]
            results = _run_layout(spec, **layout)
            changed = sorted(
                {key for replies in results for key in replies if replies[key] != plain[dtype][key]}
            )
            failure = f"{', '.join(changed)} changed" if changed else None
        except Exception:
            failure = traceback.format_exc()
        print(f"| {name} | {f'FAILED: {failure}' if failure else 'same bytes'} |")
        passed &= not failure
    return passed
