"""A worker on the simulated GPU: how it starts, what it refuses, and how it keeps the GPU busy."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.actor import visible_index
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.distributed.peer_memory import PeerMemory
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.graph_shapes import PassShape, graph_shapes, smallest_holding
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.base import Group
from seriatim.workers.startup.gpu import GpuStartup
from tests.support import simulated_gpu
from tests.support.in_process import local_engine
from tests.support.ranks import on_ranks

GIB = 1 << 30
MIB = 1 << 20
SMALL = {"device": "cuda", "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}


@pytest.fixture
def properties():
    with simulated_gpu.installed(cpu_kernels=True) as simulated:
        yield simulated


@pytest.fixture
def load(tiny, properties):
    def startup(**given):
        config = open_checkpoint(Settings(model=str(tiny), **SMALL | given)).config
        return GpuStartup(config, Group(0, 1, None, "127.0.0.1", 1))

    return startup


@pytest.fixture
def start(tiny, properties):
    return lambda **given: local_engine(Settings(model=str(tiny), **SMALL | given))


def request(name, prompt, **params):
    return EngineRequest(name, (Choice(tuple(prompt), SamplingParams(**params)),))


def test_the_triton_kernels_give_the_same_bytes_from_padded_graphs_through_peer_memory(checkpoint):
    config = open_checkpoint(Settings(model=str(checkpoint("qwen3")), **SMALL)).config
    sampled = {"max_tokens": 3, "temperature": 1.0, "logprobs": 1, "presence_penalty": 0.5, "min_tokens": 1}
    requests = [request(str(seed), range(5, 6 + 2 * seed), seed=seed, **sampled) for seed in range(3)]

    def generate(group):
        gpu = Gpu(torch.bfloat16, group.rank)
        alone = group.size == 1
        ranks = SingleRank() if alone else PeerMemory(group.over_nccl(gpu), gpu, group.host)
        settings = {"cuda_graphs": False, "block_size": 3} if alone else {"max_num_batched_tokens": 7}
        runner = ModelRunner(dataclasses.replace(config, **settings), gpu, ranks)
        runner.allocate_cache(12)
        logs = LocalEngine(runner, max_passes=2).generate(requests)
        replays = simulated_gpu.current().num_replays
        simulated_gpu.stop()
        return repr(logs), replays > 0

    with simulated_gpu.installed(), mock.patch("seriatim.workers.runner.graph_shapes.DECODE_SIZES", (4,)):
        ((expected, _),) = on_ranks(1, generate)
        assert on_ranks(2, generate) == [(expected, True)] * 2
    assert expected.count("logprob=-") == 9


def test_the_host_never_waits_for_an_idle_gpu_until_the_last_token(start):
    """Each wait has the next forward pass queued behind it, through admissions, masks and scored prompts."""
    engine = start(num_gpu_blocks_override=16)
    gpu = simulated_gpu.current()
    masked = {"allowed_token_ids": (7, 8, 9), "logit_bias": ((7, 1.0),), "temperature": 1.0, "logprobs": 2}
    requests = [request("long", [5], max_tokens=60, **masked)]
    requests += [request(str(i), range(3, 22), max_tokens=2, prompt_logprobs=1) for i in range(5)]
    stalls = gpu.num_stalls
    assert len(engine.generate(requests)["long"][0]) == 60
    assert gpu.num_stalls == stalls + 1


def test_an_upload_keeps_its_values_until_the_gpu_takes_them(properties):
    gpu = Gpu(torch.bfloat16)
    values = np.zeros(3, np.int32)
    target = gpu.upload(values)
    downloads = []
    done_at_start = simulated_gpu.current().num_done
    for turn in range(50):
        values[:] = turn
        downloads.append(gpu.download(gpu.upload(values, target)))
    assert simulated_gpu.current().num_done == done_at_start
    assert [wait()[0].tolist() for wait in downloads] == [[turn] * 3 for turn in range(50)]


def test_a_row_with_no_token_fails_alone(start):
    dead_end = request("dead end", [5], max_tokens=9, allowed_token_ids=(7,), bad_words=((7, 7, 7),))
    logs = start(num_gpu_blocks_override=8).generate([dead_end, request("other", [6], max_tokens=9)])
    assert [(record.token_id, record.failure) for record in logs["dead end"][0]] == [
        (7, None),
        (7, None),
        (-1, "masked"),
    ]
    assert len(logs["other"][0]) == 9


@pytest.mark.parametrize(
    ("step", "graph"),
    [
        ((3, 3, 0), (4, 4, 0)),
        ((250, 250, 0), (256, 256, 0)),
        ((2, 0, 1), (16, 14, 8)),
        ((100, 4, 1), (128, 32, 32)),
        ((300, 255, 2), (320, 255, 32)),
        ((2048, 0, 1), (2048, 32, 32)),
        ((2049, 0, 1), None),
        ((66, 0, 33), None),
    ],
)
def test_a_step_takes_the_smallest_graph_that_holds_it(tiny, step, graph):
    settings = Settings(model=str(tiny), device="cuda", max_num_batched_tokens=8192)
    assert smallest_holding(graph_shapes(open_checkpoint(settings).config), PassShape(*step)) == graph


def test_steps_that_mix_prompts_and_decodes_launch_no_layer_from_the_host(start):
    engine = start(num_gpu_blocks_override=16)
    captured = engine.runner.num_layers_run
    logs = engine.generate(request(str(n), range(3, 3 + n), max_tokens=9 - n // 5) for n in (1, 2, 7, 19, 30))
    assert [len(log) for (log,) in logs.values()] == [9, 9, 8, 6, 3]
    assert engine.runner.num_layers_run == captured


@pytest.mark.parametrize(
    ("major", "gibibytes", "given", "budget"),
    [
        (9, 80, {}, 8192),
        (8, 80, {}, 2048),
        (9, 24, {}, 2048),
        (9, 80, {"gpus_per_worker": 0.5}, 2048),
        (9, 80, {"max_num_batched_tokens": 100}, 100),
    ],
)
def test_a_large_new_gpu_takes_longer_steps(load, properties, monkeypatch, major, gibibytes, given, budget):
    properties.major = major
    monkeypatch.setattr(simulated_gpu.SimulatedGpu, "total_bytes", gibibytes * GIB)
    assert load(**{"max_num_batched_tokens": None} | given).runner.config.max_num_batched_tokens == budget


@pytest.mark.parametrize(
    ("given", "taken_by_others", "limit"),
    [
        ({"gpu_memory_utilization": 0.009}, 0, 0.009 * 8 * GIB),
        ({"gpu_memory_utilization": 0.52, "gpus_per_worker": 0.25}, 0, 0.13 * 8 * GIB - GIB),
        ({}, 8 * GIB - 560 * MIB, 48 * MIB),
    ],
    ids=["utilization", "a share, less its context", "what others leave, less a margin"],
)
def test_the_cache_takes_what_the_budget_leaves(start, monkeypatch, given, taken_by_others, limit):
    monkeypatch.setattr(simulated_gpu.SimulatedGpu, "taken_by_others", taken_by_others)
    num_blocks = start(**given).scheduler.pool.num_blocks
    limit -= 28 * MIB  # For the allocator's rounding, which the first case would not survive without.
    assert limit - MIB < num_blocks * (2 * 2 * 3 * 12 * 16 * 2) < limit - 200_000  # The weights' bytes.


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"gpu_memory_utilization": 0.001, "max_num_batched_tokens": 8192},
            r"cannot hold a worker's weights, about 0.00 GiB.* has 8.00 GiB.*"
            r"--gpu-memory-utilization 0.001, a worker may use 0.01 GiB.*--max-num-batched-tokens",
        ),
        (
            {
                "gpu_memory_utilization": 0.0045,
                "max_model_len": 40000,
                "hf_overrides": {"max_position_embeddings": 40000},
            },
            r"holds \d+ tokens .*--max-model-len 40000 needs 2500 blocks.*largest step take 0.00 GiB. "
            "Lower --max-model-len or raise one of --gpu-memory-utilization, --tensor-parallel-size.*auto",
        ),
        ({"kv_cache_memory_bytes": "8G"}, "does not fit.*Lower --kv-cache-memory-bytes"),
    ],
    ids=["model", "context", "cache"],
)
def test_what_cannot_fit_is_refused_with_the_figures_and_the_flag(start, given, message):
    with pytest.raises(StartupError, match=message):
        start(**given)


def drift_while(monkeypatch, condition):
    """A batch of two rows gets other bits."""
    linear = CpuKernels.linear

    def drifting(kernels, x, weight, out):
        linear(kernels, x, weight, out)
        out *= 1 + 2**-20 * (len(x) == 2 and condition())

    monkeypatch.setattr(CpuKernels, "linear", drifting)


@pytest.mark.parametrize(
    ("is_faulty", "fallbacks", "narrowed"),
    [
        (lambda kernels: False, [], False),
        (lambda kernels: kernels.uses_pdl, ["plain launches"], False),
        (lambda kernels: not kernels.tiles.is_single, ["plain launches", "mma.sync", "one tile"], True),
    ],
)
def test_a_gpu_whose_bits_move_falls_back_until_they_hold(load, monkeypatch, is_faulty, fallbacks, narrowed):
    startup = load(num_gpu_blocks_override=8)
    before = startup.runner.fingerprint
    drift_while(monkeypatch, lambda: is_faulty(startup.gpu.kernels))
    assert startup.count_blocks() == 8
    for warning, fallback in zip(startup.warnings, fallbacks, strict=True):
        assert warning.startswith(f"Falling back to {fallback}")
        assert warning.endswith("a step of 2 tokens from 2 sequences")
    assert (startup.runner.fingerprint != before) == narrowed


def test_a_gpu_whose_bits_move_after_every_fallback_is_refused(start, monkeypatch):
    drift_while(monkeypatch, lambda: True)
    with pytest.raises(StartupError, match=r"different bits in a step of 2 tokens.*seriatim check-gpu"):
        start(num_gpu_blocks_override=8)


def test_a_device_that_gives_no_token_is_refused(start, monkeypatch):
    monkeypatch.setattr(CpuKernels, "linear", lambda kernels, x, weight, out: out.fill_(torch.nan))
    with pytest.raises(StartupError, match="logits are not finite"):
        start(num_gpu_blocks_override=8)


def test_a_gpu_that_torch_cannot_use_is_an_error_that_names_the_cause(properties, monkeypatch):
    properties.major = 7
    properties.minor = 5
    with pytest.raises(StartupError, match=r"compute capability 7.5, and the kernels need 8.0"):
        Gpu(torch.float16)
    old = RuntimeError("The NVIDIA driver on your system is too old\n(found version 12040).")
    with (
        mock.patch.object(torch.cuda, "set_device", side_effect=old),
        pytest.raises(
            StartupError, match=r"CUDA 13.0, cannot use the GPU: .* too old \(found.*CUDA 12 install"
        ),
    ):
        Gpu(torch.float16)
    with mock.patch.object(torch.version, "cuda", None), pytest.raises(StartupError, match="without CUDA"):
        Gpu(torch.float16)


@pytest.mark.parametrize(("visible", "gpu", "index"), [("5", "5", 0), ("2,5", "5", 1), ("", "3", 3)])
def test_rays_gpu_is_found_among_those_that_are_visible(monkeypatch, visible, gpu, index):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert visible_index(gpu) == index
