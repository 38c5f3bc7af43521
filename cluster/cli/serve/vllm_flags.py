"""vLLM's flags that are no setting here: those that get a notice, and those that are refused with a remedy.

In the tables, a name that ends in = takes one value, and one that ends in + takes several.
"""

from collections.abc import Mapping
from typing import NamedTuple


class IdleFlag(NamedTuple):
    """A flag that cannot change what is served. `nargs` is argparse's."""

    nargs: int | str | None
    reason: str


_IDLE = {
    "steps are captured at fixed sizes, and nothing else is compiled ahead; see --enforce-eager": """
        compilation-config= optimization-level= performance-mode= max-seq-len-to-capture=
        cudagraph-capture-sizes+ cuda-graph-sizes+ max-cudagraph-capture-size=""",
    "it chooses among vLLM's kernels, and there is one of each here": """
        attention-backend= attention-config= kernel-config= moe-backend= linear-backend= all2all-backend=
        ir-op-priority= enable-flashinfer-autotune monokernel disable-cascade-attn
        sparse-indexer-topk-backend=
        mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= gdn-prefill-backend= kda-prefill-backend=
        kda-decode-backend= mm-encoder-attn-backend= use-fp64-gumbel enable-cumem-allocator""",
    "it tunes vLLM's scheduler; see --max-num-seqs and --max-num-batched-tokens": """
        max-num-scheduled-tokens= max-num-active-seqs= max-num-partial-prefills= max-long-partial-prefills=
        long-prefill-token-threshold= long-prefill-token-threshold-adaptive num-scheduler-steps= watermark=
        disable-chunked-mm-input scheduler-reserve-full-isl prefill-schedule-interval= async-scheduling-depth=
        cache-aware-admission-window= cache-aware-admission-threshold= pp-microbatch-min-tokens=""",
    "it tunes vLLM's KV cache": """
        prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit= kv-sharing-fast-prefill
        disable-hybrid-kv-cache-manager enable-extensible-kv-cache swa-bounded-replay mamba-block-size=
        mamba-cache-mode= mamba-cache-dtype= mamba-ssm-cache-dtype=""",
    "it tunes how vLLM's ranks work together": """
        enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
        enable-eplb eplb-config= expert-placement-strategy= enable-ep-weight-filter dp-sync-interval=
        enable-batch-sharded-sampling disable-nccl-for-dp-synchronization enable-shm-tensor-arena numa-bind
        numa-bind-nodes+ numa-bind-cpus+ distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        data-parallel-rpc-port= master-port= dcp-comm-backend= cp-kv-cache-interleave-size=""",
    "each worker reads its own share of the safetensors files that the model's index names": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
        model-loader-extra-config= ignore-patterns+ use-tqdm-on-load max-parallel-loading-workers=
        shuffle-safetensors-files allow-deprecated-quantization""",
    "encoded images are cached, within --image-cache-bytes": """
        mm-processor-cache-gb= disable-mm-preprocessor-cache mm-processor-cache-type= mm-hasher-algorithm=
        mm-shm-cache-max-object-size-mb= encoder-cache-size=""",
    "one process runs the whole vision tower": "mm-encoder-tp-mode= mm-tensor-ipc= skip-mm-profiling",
    "weights are never offloaded": """
        cpu-offload-gb= cpu-offload-params+ offload-backend= offload-group-size= offload-num-in-group=
        offload-prefetch-step= offload-params+""",
    "each worker holds the adapters' outputs that it needs": "fully-sharded-loras",
    "an FP8 cache takes values as they are": "calculate-kv-scales",
    "a preempted sequence is computed again, not swapped": """
        swap-space= kv-offloading-size= kv-offloading-backend=""",
    "drafts are set through --speculative-config, and none changes a result": """
        spec-method= spec-model= spec-tokens=""",
    "tokens are grouped when streams are many; see --max-stream-delay-s": "stream-interval=",
    "each constraint goes to an engine that enforces all of it": "guided-decoding-backend=",
    "reasoning is parsed unless --reasoning-parser is none": "enable-reasoning",
    "they are always left out then": "exclude-tools-when-tool-choice-none",
    "prefill is always chunked, and that changes no result": "enable-chunked-prefill",
    "workers are always Ray actors": "distributed-executor-backend=",
    "engines are always Serve replicas": "data-parallel-backend=",
    "a model's own code is never run": "trust-remote-code code-revision=",
    "each request has its own seed, which its reply names": "seed=",
    "that is always on": """
        enable-prompt-tokens-details enable-scale-out enable-request-id-headers enable-server-load-tracking
        enable-fault-tolerance interleave-mm-strings""",
    "requests are logged only with --enable-log-requests": """
        disable-log-requests disable-uvicorn-access-log disable-access-log-for-endpoints=""",
    "no prompt or output is ever logged": "max-log-len= enable-log-outputs enable-log-deltas log-error-stack",
    "the metrics are those at /metrics": """
        show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample= cudagraph-metrics
        enable-mfu-metrics enable-logging-iteration-details aggregate-engine-logging""",
    "Ray Serve runs the HTTP server": """
        uvicorn-log-level= h11-max-incomplete-event-size= h11-max-header-count= renderer-num-workers=
        disable-frontend-multiprocessing enable-offline-docs""",
}
_NARGS: Mapping[str, int | str | None] = {"=": None, "+": "+"}
IDLE_FLAGS = {
    f"--{name.rstrip('=+')}": IdleFlag(_NARGS.get(name[-1], 0), reason)
    for reason, names in _IDLE.items()
    for name in names.split()
}

_ONE_DEGREE = "Use --tensor-parallel-size, which takes any number and spans nodes"
# Flags that are idle only at these values, and what to do in place of any other.
IDLE_VALUES = {
    "--decode-context-parallel-size": (("1",), _ONE_DEGREE),
    "--prefill-context-parallel-size": (("1",), _ONE_DEGREE),
    "--lora-dtype": (("auto",), "Leave it out, and adapters have the model's dtype"),
    "--load-format": (
        ("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
        "Name a folder or hub model that has safetensors files",
    ),
    "--config-format": (("auto", "hf"), "Name a model that has transformers' config.json"),
    "--model-impl": (("auto", "vllm"), "Leave it out; docs/models.md lists the families"),
    "--tokenizer-mode": (("auto", "hf"), "Leave it out, and the model's tokenizer.json is used"),
    "--chat-template-content-format": (
        ("auto",),
        "Leave it out, and the template is tried to see which it takes",
    ),
    "--response-role": (("assistant",), "Leave it out, and replies are the assistant's"),
    "--task": (("auto", "generate"), "Serve embeddings and scores with another server"),
    "--runner": (("auto", "generate"), "Serve embeddings and scores with another server"),
}

_REFUSED = {
    "Join the nodes in a Ray cluster, and run the command once with --address": """
        nnodes node-rank master-addr headless data-parallel-rank data-parallel-start-rank
        data-parallel-address data-parallel-size-local data-parallel-hybrid-lb data-parallel-external-lb
        data-parallel-multi-port-external-lb""",
    "Use --route-prefix, which moves the routes": "root-path",
    "Use --host and --port": "uds grpc grpc-port",
    "Put a proxy in front of the server": "middleware",
    "Use --max-queued-seqs and --max-open-requests": "max-num-queued-reqs max-num-queued-tokens",
    "Use --autoscaling-config": "enable-elastic-ep",
    "Set CUDA_VISIBLE_DEVICES": "device-ids",
    "Send each image as a data: URL, or use --allowed-media-domains": "allowed-local-media-path",
    "Download that tokenizer, and name its folder with --tokenizer": "tokenizer-revision",
    "Use --hf-overrides": "hf-config-path disable-sliding-window rope-scaling rope-theta",
    "Leave it out: /inference/v1/generate takes and gives token ids": "skip-tokenizer-init tokens-only",
    "Leave it out: every engine does both prefill and decode": "kv-transfer-config ec-transfer-config",
    "Use a parser that --help lists": "tool-parser-plugin reasoning-parser-plugin",
    "Start the server with --chat-template": "trust-request-chat-template",
    "Run the tools in the client, as functions": "tool-server",
    "Use a request's logit_bias, bad_words or structured_outputs": "logits-processors masked-token-ids",
    "Set SERIATIM_LOG_FILE, or use --log-level": "logging-config log-config-file",
    "Scrape /metrics, and use --enable-log-requests": "otlp-traces-endpoint collect-detailed-traces",
}
REMEDIES = {f"--{name}": remedy for remedy, names in _REFUSED.items() for name in names.split()}

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpb": "--data-parallel-backend",
    "-dpp": "--data-parallel-rpc-port",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-n": "--nnodes",
    "-r": "--node-rank",
}
# Of --speculative-config, beside those whose names end in mtp.
ABSENT_DRAFT_METHODS = ("eagle", "medusa", "mlp_speculator", "dflash", "suffix")
