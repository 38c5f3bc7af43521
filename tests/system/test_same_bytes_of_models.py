"""The same-bytes matrix for the later families, the FP8 cache, adapters and pipeline stages."""

import functools

import pytest

from tests.support import adapters, families, simulated_gpu
from tests.support.in_process import HoppingSource, InProcess
from tests.support.threaded import Threaded
from tests.system import matrix

# One of each kind of cache is in the quick set.
_QUICK = ("gemma4, per-layer inputs", "qwen3-next", "deepseek-v3")
FAMILIES = [
    each if each in _QUICK else pytest.param(each, marks=pytest.mark.long) for each in families.LATER_FAMILIES
]


@functools.cache
def baseline(model, **settings):
    return matrix.alone(InProcess(model, **matrix.SHARED, **matrix.PLAIN, **settings), matrix.FAMILY_REQUESTS)


def together(api, requests=matrix.FAMILY_REQUESTS):
    return dict(zip(requests, map(matrix.essence, api.ask_together(list(requests.values()))), strict=True))


def tight(model):
    """So few blocks that sequences are preempted, however many tables the model has."""
    least = InProcess(
        model, **matrix.SHARED, block_size=5, max_num_batched_tokens=29
    ).source.engine.runner.config.min_cache_blocks
    return {"block_size": 5, "max_num_batched_tokens": 29, "num_gpu_blocks_override": least + 30}


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_drafts_preemption_and_prefix_hits(checkpoint, family):
    model = checkpoint(family)
    settings = tight(model) | matrix.DRAFTS
    matrix.check(
        InProcess(model, **matrix.SHARED, **settings), baseline(model), settings, matrix.FAMILY_REQUESTS
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_failover(checkpoint, family):
    model = checkpoint(family)
    source = HoppingSource(model, **matrix.SHARED)
    assert matrix.alone(InProcess(model, source, **matrix.SHARED), matrix.FAMILY_REQUESTS) == baseline(model)
    assert source.num_hops > 3 * len(matrix.FAMILY_REQUESTS)


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs(checkpoint, family):
    model = checkpoint(family)
    expected = baseline(model)
    with simulated_gpu.installed(cpu_kernels=True):
        settings = matrix.GPU | matrix.DRAFTS | {"gpu_memory_utilization": 0.01}
        assert together(InProcess(model, **matrix.SHARED, **settings)) == expected
        assert simulated_gpu.current().num_replays > 0


@pytest.mark.long
@pytest.mark.parametrize("layout", ["defaults", "chunks of 1", "blocks of 32, three sequences", "drafts"])
@pytest.mark.parametrize("family", families.LATER_FAMILIES)
def test_every_request_on_every_family(checkpoint, family, layout):
    model = checkpoint(family)
    expected = matrix.alone(InProcess(model, **matrix.SHARED, **matrix.PLAIN))
    matrix.check(
        InProcess(model, **matrix.SHARED, **matrix.LAYOUTS[layout]), expected, matrix.LAYOUTS[layout]
    )


@pytest.mark.parametrize("family", ["llama", pytest.param("deepseek-v3", marks=pytest.mark.long)])
def test_an_fp8_cache(checkpoint, family):
    model = checkpoint(family)
    expected = baseline(model, kv_cache_dtype="fp8")
    assert not set(expected.values()) & set(baseline(model).values())
    settings = tight(model) | {"kv_cache_dtype": "fp8"}
    matrix.check(InProcess(model, **matrix.SHARED, **settings), expected, settings, matrix.FAMILY_REQUESTS)


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    """A server's settings, and what each request gives alone."""
    settings = matrix.SHARED | adapters.three(tmp_path_factory.mktemp("adapters"), tiny)
    return settings, matrix.alone(InProcess(tiny, **settings, **matrix.PLAIN), matrix.ADAPTER_REQUESTS)


def test_the_base_models_bytes_are_the_same_with_adapters_on(tiny, adapted):
    assert {name: adapted[1][name] for name in matrix.FAMILY_REQUESTS} == baseline(tiny)


@pytest.mark.parametrize("layout", matrix.ADAPTER_LAYOUTS)
def test_adapters(tiny, adapted, layout):
    shared, expected = adapted
    settings = matrix.ADAPTER_LAYOUTS[layout]
    with simulated_gpu.installed(cpu_kernels=True):
        matrix.check(InProcess(tiny, **shared, **settings), expected, settings, matrix.ADAPTER_REQUESTS)
        assert "device" not in settings or simulated_gpu.current().num_replays > 0


def test_adapters_through_failover(tiny, adapted):
    shared, expected = adapted
    source = HoppingSource(tiny, **shared)
    assert matrix.alone(InProcess(tiny, source, **shared), matrix.ADAPTER_REQUESTS) == expected


def test_adapters_on_ranks_and_stages(tiny, adapted):
    shared, expected = adapted
    api = Threaded(tiny, **shared, tensor_parallel_size=2, pipeline_parallel_size=2, max_loras=2)
    assert together(api, matrix.ADAPTER_REQUESTS) == expected


@pytest.mark.parametrize("spread", [False, True], ids=["by column", "by expert"])
def test_an_adapter_of_the_experts_on_ranks(checkpoint, tmp_path, spread):
    model = checkpoint("qwen3-moe")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapters.build(tmp_path, model, target_modules=["v_proj"], target_parameters=stacks)
    settings = matrix.SHARED | {"enable_lora": True, "lora_modules": [f"a={tmp_path}"]}
    requests = {
        name: matrix.ADAPTER_REQUESTS[name] for name in ("choices", "choices, a", "scored choices, a")
    }
    api = Threaded(model, **settings, tensor_parallel_size=3, enable_expert_parallel=spread)
    assert together(api, requests) == matrix.alone(InProcess(model, **settings, **matrix.PLAIN), requests)


@pytest.mark.parametrize("family", FAMILIES)
def test_ranks(checkpoint, family):
    model = checkpoint(family)
    assert together(
        Threaded(model, **matrix.SHARED, tensor_parallel_size=2, enable_expert_parallel=True)
    ) == baseline(model)


@pytest.mark.parametrize(
    ("family", "stages", "ranks"),
    [
        ("llama", 2, 1),
        ("qwen3-next", 3, 1),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [("gpt-oss", 3, 2), ("deepseek-v3", 2, 2), ("gemma3", 3, 1)]
        ),
    ],
)
def test_pipeline_stages(checkpoint, family, stages, ranks):
    model = checkpoint(family)
    settings = tight(model) | {"pipeline_parallel_size": stages, "tensor_parallel_size": ranks}
    matrix.check(
        api := Threaded(model, **matrix.SHARED, **settings), baseline(model), settings, matrix.FAMILY_REQUESTS
    )
    held = [len(worker.runner.model.decoder.layers) for worker in api.workers[::ranks]]
    assert sum(held) == api.workers[0].runner.config.spec.num_layers


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "qwen3-vl"])
def test_every_request_through_pipeline_stages(checkpoint, family):
    model = checkpoint(family)
    requests = matrix.REQUESTS if family == "llama" else matrix.IMAGE_REQUESTS
    expected = matrix.alone(InProcess(model, **matrix.SHARED, **matrix.PLAIN), requests)
    matrix.check(Threaded(model, **matrix.SHARED, pipeline_parallel_size=2), expected, {}, requests)


def test_pipeline_stages_on_the_gpu_path(tiny):
    expected = baseline(tiny)
    with simulated_gpu.installed(cpu_kernels=True):
        api = Threaded(
            tiny, **matrix.SHARED, **matrix.GPU, pipeline_parallel_size=2, num_gpu_blocks_override=60
        )
        try:
            assert together(api) == expected
            assert all(api.on_each(lambda rank: simulated_gpu.current().num_replays))
        finally:
            api.on_each(lambda rank: simulated_gpu.stop())


@pytest.mark.parametrize("family", ["qwen3-vl", pytest.param("qwen3.5-vl", marks=pytest.mark.long)])
def test_images(checkpoint, family):
    model = checkpoint(family)
    expected = matrix.alone(InProcess(model, **matrix.SHARED, **matrix.PLAIN), matrix.IMAGE_REQUESTS)
    settings = tight(model) | matrix.DRAFTS
    matrix.check(InProcess(model, **matrix.SHARED, **settings), expected, settings, matrix.IMAGE_REQUESTS)
