"""The same-bytes matrix, on a few of the model's layers: every layout against a plain engine."""

import gc
import hashlib
import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from seriatim.cluster.cli.gpu_check.engine import LenientStartup
from seriatim.cluster.cli.gpu_check.models import all_scaled, layers_of_every_kind, scaled, worker_config
from seriatim.cluster.cli.gpu_check.ranks import ALONE, on_ranks
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.cluster.cli.gpu_check.seeded_weights import SeededWeights
from seriatim.cluster.cli.gpu_check.workloads import random_prompt
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.engine.scheduler.scheduler import Progress
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.worker import LoraLimits
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.base import Group


@dataclass(frozen=True)
class Layout:
    """One way to run the engine. `settings` are fields of `WorkerConfig`."""

    settings: dict[str, Any] = field(default_factory=dict)
    dtype: str = "bfloat16"
    fp8_cache: bool = False
    ranks: int = 1
    shares_a_gpu: bool = False
    preempts: bool = False
    is_plain: bool = False


@dataclass(frozen=True)
class Replies:
    """Each probe's records as text, which keeps a float's every bit."""

    in_a_crowd: dict[str, str]
    alone: dict[str, str]
    fingerprint: str
    refusal: str | None


_PLAIN = Layout({"cuda_graphs": False, "max_num_seqs": 1}, is_plain=True)
_NCCL = {"peer_gathers": False}
_SPREAD = {"expert_parallel": True}
# Those that compile no further kernel come first.
_LAYOUTS = {
    "graphs": Layout(),
    "eager": Layout({"cuda_graphs": False}),
    "preemption": Layout(preempts=True),
    "chunks of 37, blocks of 5": Layout({"max_num_batched_tokens": 37, "block_size": 5}),
    "2 GPUs": Layout(ranks=2),
    "2 GPUs over NCCL": Layout(_NCCL, ranks=2),
    "2 GPUs, experts spread": Layout(_SPREAD, ranks=2),
    "4 GPUs": Layout(ranks=4),
    "4 GPUs over NCCL, experts spread": Layout(_NCCL | _SPREAD, ranks=4),
    "2 ranks on one GPU": Layout(ranks=2, shares_a_gpu=True),
    "3 ranks on one GPU, experts spread": Layout(_SPREAD, ranks=3, shares_a_gpu=True),
    "LoRA on": Layout({"lora": LoraLimits(8, 16)}),
    "FP8 cache": Layout(fp8_cache=True),
    "float16": Layout(dtype="float16"),
}
_SAMPLERS: list[dict[str, Any]] = [
    {},
    {"temperature": 1.0, "prompt_logprobs": 2},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 1.0, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": ((7, 9.0),)},
    {"temperature": 1.0, "allowed_token_ids": (1, 2, 3), "stop_token_ids": frozenset({1}), "min_tokens": 2},
]


class _PreemptingEngine(LocalEngine):
    """It preempts each sequence after every third token."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner, max_passes=4)
        self._records_seen: dict[int, int] = {}

    def step(self) -> Progress | None:
        progress = super().step()
        for sequence in list(self.scheduler.running.values()):
            if sequence.num_records >= self._records_seen.get(sequence.number, 0) + 3:
                self._records_seen[sequence.number] = sequence.num_records
                self.scheduler.preempt(sequence)
        return progress


def _requests(spec: ModelSpec, sizes: list[int], name: str) -> list[EngineRequest]:
    """Prompts are prefixes of one text, so they meet in the cache."""
    text = random_prompt(spec, max(sizes), random.Random(0))
    requests = []
    for index, size in enumerate(sizes):
        params = SamplingParams(scaled(spec, 12), seed=index, logprobs=3, **_SAMPLERS[index % len(_SAMPLERS)])
        requests.append(EngineRequest(f"{name} {index}", (Choice(text[:size], params),)))
    return requests


def _start(group: Group, spec: ModelSpec, layout: Layout) -> LenientStartup:
    defaults = {
        "max_model_len": min(spec.max_positions, 2048),
        "max_num_seqs": scaled(spec, 32),
        "max_num_batched_tokens": scaled(spec, 2048),
        "num_blocks": 2048,
        "fp8_cache": layout.fp8_cache,
        "gpus_per_worker": 1 / layout.ranks if layout.shares_a_gpu else 1,
    }
    config = worker_config(spec, layout.dtype, **(defaults | layout.settings))
    index = 0 if layout.shares_a_gpu else group.rank
    startup = LenientStartup(config, group, index, layout.shares_a_gpu, SeededWeights(config))
    startup.allocate_cache(startup.count_blocks())
    for cache in startup.runner.caches:
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    return startup


def _replies(group: Group, spec: ModelSpec, layout: Layout) -> Replies:
    """When sent cold in a crowd, then warm and alone."""
    startup = _start(group, spec, layout)
    if layout.is_plain:
        engine = LocalEngine(startup.runner, depth=1, prefix_caching=False)
    elif layout.preempts:
        engine = _PreemptingEngine(startup.runner)
    else:
        engine = LocalEngine(startup.runner, max_passes=4)
    probes = _requests(spec, all_scaled(spec, 1, 70, 505, 1100, 1530), "probe")
    crowd = [] if layout.is_plain else _requests(spec, all_scaled(spec, *range(2, 400, 17)), "crowd")
    together = engine.generate([*crowd[::2], *probes, *crowd[1::2]])
    alone = {name: log for probe in probes for name, log in engine.generate([probe]).items()}
    if any(record.failure for (log,) in alone.values() for record in log):
        raise RuntimeError("a request failed, so the comparison would prove nothing")
    if layout.preempts and not engine.scheduler.num_preemptions:
        raise RuntimeError("nothing was preempted")
    in_a_crowd, by_itself = ({name: repr(logs[name]) for name in alone} for logs in (together, alone))
    return Replies(in_a_crowd, by_itself, startup.runner.fingerprint, startup.refusal)


def _run_layout(spec: ModelSpec, layout: Layout) -> list[Replies]:
    gc.collect()  # The last layout's model must leave the GPU.
    torch.cuda.empty_cache()
    if layout.ranks == 1:
        return [_replies(ALONE, spec, layout)]
    return on_ranks(layout.ranks, _replies, spec, layout)


def _compare(name: str, by_rank: list[Replies], plain: Replies, report: Report) -> None:
    """Machines that print one fingerprint must print one digest."""
    sent = [each for replies in by_rank for each in (replies.in_a_crowd, replies.alone)]
    changed = sorted({probe for each in sent for probe in each if each[probe] != plain.alone[probe]})
    report.row(
        layout=name,
        result="CHANGED" if changed else "same bytes",
        fingerprint=by_rank[0].fingerprint[:12],
        digest=hashlib.sha256(repr(by_rank[0].alone).encode()).hexdigest()[:12],
    )
    if changed:
        report.fail(f"with {name}, these changed: {', '.join(changed)}")
    if by_rank[0].refusal:
        report.fail(f"with {name}, a server would refuse to start", by_rank[0].refusal)


def run(spec: ModelSpec, report: Report) -> None:
    spec = replace(spec, num_layers=layers_of_every_kind(spec, 4))
    plain: dict[tuple[str, bool], Replies] = {}
    for name, layout in _LAYOUTS.items():
        if layout.settings.get("expert_parallel") and not spec.experts:
            continue
        if layout.ranks > torch.cuda.device_count() and not layout.shares_a_gpu:
            report.row(layout=name, result="not run: too few GPUs", fingerprint=None, digest=None)
            continue
        with report.attempt(name):
            if (types := (layout.dtype, layout.fp8_cache)) not in plain:
                (plain[types],) = _run_layout(spec, replace(_PLAIN, dtype=types[0], fp8_cache=types[1]))
            _compare(name, _run_layout(spec, layout), plain[types], report)
