"""`LLM.generate` against the server, on the `batch` workload. The target is to be at least as fast.

python benchmarks/offline.py [--model MODEL] [--rounds N]
"""

import argparse
import statistics
import sys
import time

from seriatim.cluster.cli.bench.workload import WORKLOADS, Workload
from seriatim.cluster.cli.llm import LLM
from seriatim.cluster.offline.params import SamplingParams, TokensPrompt
from serving import SMOLLM2, WARM_UP, measure, paused, ratio, server, wait_until_quiet

BATCH = WORKLOADS["batch"]
_CACHE_BYTES = 1 << 30  # Both hold the model at once.


def _offline_rate(llm: LLM, workload: Workload, prompts: list[list[int]]) -> float:
    params = SamplingParams(temperature=0, max_tokens=workload.output_tokens, ignore_eos=True)
    started = time.perf_counter()
    outputs = llm.generate([TokensPrompt(prompt_token_ids=ids) for ids in prompts], params, use_tqdm=False)
    seconds = time.perf_counter() - started
    num_tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
    if num_tokens != len(prompts) * workload.output_tokens or any(each.num_cached_tokens for each in outputs):
        sys.exit("the round is void, since tokens are missing or the cache held a prompt")
    return num_tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    served: list[float] = []
    offline: list[float] = []
    with (
        server(arguments.model, ["--kv-cache-memory-bytes", str(_CACHE_BYTES)]) as (url, process),
        LLM(arguments.model, kv_cache_memory_bytes=_CACHE_BYTES) as llm,
    ):
        measure(url, WARM_UP)
        _offline_rate(llm, WARM_UP, WARM_UP.prompts(None))
        wait_until_quiet(process)
        for _ in range(arguments.rounds):
            prompts = BATCH.prompts(None)
            served.append(measure(url, BATCH, prompts)["output_tokens_per_s"])
            with paused(process):
                offline.append(_offline_rate(llm, BATCH, prompts))
    print("| `LLM.generate`, tokens/s | Server, tokens/s | Ratio (range) |\n|---|---|---|")
    print(
        f"| {statistics.median(offline):.0f} | {statistics.median(served):.0f} | {ratio(offline, served)} |"
    )


if __name__ == "__main__":
    main()
