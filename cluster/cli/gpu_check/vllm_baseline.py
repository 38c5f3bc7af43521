"""The same work through vLLM in its default mode, on random weights of its own, where it is installed."""

import importlib
import importlib.util
import json
import os
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seriatim.cluster.cli.gpu_check.models import CONFIGS, MODELS, scaled
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.cluster.cli.gpu_check.workloads import (
    SAMPLING,
    SATURATED,
    longest_sequence,
    most_streams,
    random_prompt,
    saturating_requests,
    workloads,
)
from seriatim.workers.config.model import ModelSpec

# Left alone, it reports its use, asks the hub for files, and listens on an outward address.
_KEEP_TO_THIS_MACHINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}


def _time_workloads(vllm: Any, llm: Any, spec: ModelSpec, report: Report) -> None:
    def generate_ms(requests: Sequence[tuple[Sequence[int], int]]) -> float:
        prompts = [{"prompt_token_ids": list(prompt)} for prompt, _ in requests]
        params = [
            vllm.SamplingParams(max_tokens=output, ignore_eos=True, detokenize=False, **SAMPLING)
            for _, output in requests
        ]
        started = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return 1000 * (time.perf_counter() - started)

    draw = random.Random(0)
    steps = scaled(spec, 64)
    generate_ms([(random_prompt(spec, steps, draw), steps)])
    for workload in workloads(spec):
        if not workload.streams:
            request = (random_prompt(spec, workload.prompt, draw), 1)
            report.row(workload=str(workload), ms=min(generate_ms([request]) for _ in range(3)))
        elif not workload.prompt:  # Two runs differ only in steps in which every stream decodes.
            contexts = [random_prompt(spec, workload.context, draw) for _ in range(workload.streams)]
            short, long = (generate_ms([(each, n * steps) for each in contexts]) for n in (1, 2))
            report.row(workload=str(workload), ms=(long - short) / steps)
    requests = saturating_requests(spec)
    report.row(workload=SATURATED, ms=generate_ms(requests) / sum(output for _, output in requests))


def run(spec: ModelSpec, report: Report) -> None:
    if importlib.util.find_spec("vllm") is None:
        report.note("Not run, since vLLM is not installed.")
        return
    os.environ.update(_KEEP_TO_THIS_MACHINE)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    vllm = importlib.import_module("vllm")
    report.note(f"This is vLLM {vllm.__version__}.")
    config = next(CONFIGS[name] for name, each in MODELS.items() if each == spec)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = vllm.LLM(
            model=folder,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=longest_sequence(spec),
            max_num_seqs=most_streams(spec),
        )
        _time_workloads(vllm, llm, spec, report)
