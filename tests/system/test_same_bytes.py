import functools
import math

import pytest

from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.protocol.sampling_params import SamplingParams
from tests.support import dialects, simulated_gpu
from tests.support.client import user
from tests.support.in_process import HoppingSource, InProcess
from tests.support.on_ray import App, Server, listeners, users_environment
from tests.system import matrix


@functools.cache
def baseline(model, dtype="auto", **settings):
    return matrix.alone(InProcess(model, dtype=dtype, **matrix.SHARED, **matrix.PLAIN, **settings))


@functools.cache
def image_baseline(model):
    return matrix.alone(InProcess(model, **matrix.SHARED, **matrix.PLAIN), matrix.IMAGE_REQUESTS)


@pytest.mark.parametrize("layout", matrix.LAYOUTS)
def test_every_layout(tiny, layout):
    settings = matrix.LAYOUTS[layout]
    matrix.check(InProcess(tiny, **matrix.SHARED, **settings), baseline(tiny), settings)


@pytest.mark.parametrize(
    "layout",
    [pytest.param(each, marks=pytest.mark.long) if each == "graphs" else each for each in matrix.GPU_LAYOUTS],
)
def test_every_layout_on_the_gpu_path(tiny, layout):
    """With the CPU's kernels on the simulated GPU, the bytes have to be the CPU's own."""
    settings = matrix.GPU_LAYOUTS[layout]
    expected = baseline(tiny)
    with simulated_gpu.installed(cpu_kernels=True):
        matrix.check(InProcess(tiny, **matrix.SHARED, **settings), expected, settings)
        assert (simulated_gpu.current().num_replays > 0) == ("graphs" in layout)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "not through peer memory: the GPUs cannot map each other's memory"),
        (["--gpus-per-worker", 0.5], "Ranks share a GPU"),
    ],
    ids=["two GPUs", "one GPU shared"],
)
def test_the_command_takes_the_gpus_that_ray_has(tiny, tmp_path, flags, said):
    env = users_environment(**simulated_gpu.environment(tmp_path, cpu_kernels=True))
    flags = [*flags, "-tp", 2, "--served-model-name", "tiny", "--max-model-len", 320, "--max-num-seqs", 4]
    flags += ["--num-gpu-blocks-override", 60, "--port", 0]
    with Server(tmp_path, tiny, *flags, env=env).ready() as server:
        replies = server.ask_together(list(matrix.REQUESTS.values()), stream=True)
        assert dict(zip(matrix.REQUESTS, map(matrix.essence, replies), strict=True)) == baseline(tiny)
        assert said in server.output
        assert {address.is_loopback for address in listeners(server.family())} == {True}


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen2.5-vl"])
def test_every_request_preempted_again_and_again(checkpoint, family, caching):
    """A small cache preempts only some sequences. Here each one is, in its prompt and in its output."""
    model = checkpoint(family)
    requests, expected = (
        (matrix.REQUESTS, baseline) if family == "llama" else (matrix.IMAGE_REQUESTS, image_baseline)
    )
    settings = {"enable_prefix_caching": caching, "max_num_batched_tokens": 64, "max_decode_steps": 8}
    api = InProcess(model, **matrix.SHARED, **settings)
    engine = api.source.engine
    seen = {}
    step = engine.step

    def step_and_preempt():
        progress = step()
        for sequence in list(engine.scheduler.running.values()):
            if sequence.num_records >= seen.get(sequence.number, 0) + 5:
                seen[sequence.number] = sequence.num_records
                engine.scheduler.preempt(sequence)
        return progress

    engine.step = step_and_preempt
    assert matrix.alone(api, requests) == expected(model)
    assert len(seen) >= len(requests)


@pytest.mark.parametrize("family", ["llama", "qwen2.5-vl"])
def test_every_request_failed_over_again_and_again(checkpoint, family):
    """Each moves between two unlike engines every few records, in a scored prompt and in its output."""
    model = checkpoint(family)
    requests, expected = (
        (matrix.REQUESTS, baseline) if family == "llama" else (matrix.IMAGE_REQUESTS, image_baseline)
    )
    source = HoppingSource(model, **matrix.SHARED)
    assert matrix.alone(InProcess(model, source, **matrix.SHARED), requests) == expected(model)
    assert source.num_hops > 3 * len(requests)


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama3", "float32"), ("qwen2", "float16"), ("qwen3", "bfloat16")]
)
def test_every_family_and_dtype(checkpoint, family, dtype):
    model = checkpoint(family)
    settings = {**matrix.LAYOUTS["preemption"], "max_num_batched_tokens": 29}
    matrix.check(InProcess(model, dtype=dtype, **matrix.SHARED, **settings), baseline(model, dtype), settings)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("gpt-oss, MXFP4", layout) for layout in matrix.WINDOW_LAYOUTS),
        ("qwen3-moe", "preemption, small chunks"),
        *(
            pytest.param(family, "preemption, small chunks", marks=pytest.mark.long)
            for family in ("granite-moe", "qwen2, GPTQ with desc_act")
        ),
    ],
)
def test_experts_windows_and_four_bits(checkpoint, family, layout):
    model = checkpoint(family)
    settings = matrix.WINDOW_LAYOUTS[layout]
    matrix.check(InProcess(model, **matrix.SHARED, **settings), baseline(model), settings)


def test_processed_logprobs(tiny):
    mode = {"logprobs_mode": "processed_logprobs"}
    settings = matrix.LAYOUTS["preemption"]
    matrix.check(InProcess(tiny, **mode, **matrix.SHARED, **settings), baseline(tiny, **mode), settings)


@pytest.mark.parametrize(
    "layout",
    ["drafts", "chunks of 1", "chunks of 37, blocks of 5", "preemption", "preemption with no cache"],
)
@pytest.mark.parametrize("family", ["qwen2.5-vl", "idefics3"])
def test_images(checkpoint, family, layout):
    model = checkpoint(family)
    settings = matrix.LAYOUTS[layout]
    client = InProcess(model, **matrix.SHARED, **settings)
    matrix.check(client, image_baseline(model), settings, matrix.IMAGE_REQUESTS)


def test_images_on_the_gpu_path(checkpoint):
    """One-token chunks come about, inside images too, and those must not be replayed from a graph."""
    model = checkpoint("qwen2.5-vl")
    settings = matrix.GPU | {"max_num_batched_tokens": 4}
    expected = image_baseline(model)
    requests = matrix.IMAGE_REQUESTS
    with simulated_gpu.installed(cpu_kernels=True):
        replies = InProcess(model, **matrix.SHARED, **settings).ask_together(list(requests.values()))
        assert dict(zip(requests, map(matrix.essence, replies), strict=True)) == expected
        assert simulated_gpu.current().num_replays > 0


@pytest.mark.long
@pytest.mark.parametrize("layout", matrix.EXPERT_LAYOUTS)
@pytest.mark.parametrize("family", ["gpt-oss, MXFP4", "gpt-oss", "qwen3-moe"])
def test_experts_on_real_actors(cluster, checkpoint, family, layout):
    model = checkpoint(family)
    settings = matrix.EXPERT_LAYOUTS[layout]
    with App(cluster, "matrix", model, **matrix.SHARED, **settings) as app:
        matrix.check(app, baseline(model), settings)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(pytest.param("llama", layout, marks=pytest.mark.long) for layout in matrix.RAY_LAYOUTS),
        ("qwen2", "3 ranks, small chunks"),  # More ranks than KV heads.
        pytest.param("qwen3", "3 ranks, small chunks", marks=pytest.mark.long),
    ],
)
def test_every_layout_on_real_actors(cluster, checkpoint, family, layout):
    model = checkpoint(family)
    settings = matrix.RAY_LAYOUTS[layout]
    with App(cluster, "matrix", model, **matrix.SHARED, **settings) as app:
        matrix.check(app, baseline(model), settings)


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "SmolLM2"])
def test_prefill_equals_decode_at_every_position(checkpoint, smollm2, family):
    api = InProcess(smollm2 if family == "SmolLM2" else checkpoint(family), max_model_len=512)
    common = {"logprobs": 5, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (decoded,) = api.ask({"prompt": [40], "max_tokens": 140, "seed": 1, "ignore_eos": True, **common})[
        "choices"
    ]
    (scored,) = api.ask({"prompt": [40, *decoded["token_ids"]], "max_tokens": 0, "echo": True, **common})[
        "choices"
    ]
    for key in ("tokens", "token_logprobs", "top_logprobs"):
        assert len(decoded["logprobs"][key]) == 140
        assert repr(scored["logprobs"][key][1:]) == repr(decoded["logprobs"][key])


def test_a_choice_finishes_the_prompt_that_it_lent_even_if_scoring_it_has_failed(tiny, monkeypatch):
    def engine():
        return InProcess(tiny, max_model_len=64, max_num_batched_tokens=32).source.engine

    prompt = tuple(range(40, 90))
    failing = engine()
    scorer, other = (Choice(prompt, SamplingParams(4, logprobs=0, prompt_logprobs=k)) for k in (0, None))
    logits = failing.runner.logits
    poison = iter([math.nan])
    monkeypatch.setattr(failing.runner, "logits", lambda rows: logits(rows).mul_(next(poison, 1)))
    failed, borrowed = failing.generate([EngineRequest("r", (scorer, other))])["r"]
    assert [record.failure for record in failed] == ["overflow"]
    assert repr([borrowed]) == repr(engine().generate([EngineRequest("r", (other,))])["r"])


def test_greedy_output_ignores_the_number_of_neighbours(api):
    body = {"messages": user("Explain tides."), "temperature": 0, "max_tokens": 256, "logprobs": True}
    expected = repr(api.ask(body)["choices"])
    for count in (8, 32, 100):
        assert repr(api.ask_together([*(matrix.CROWD * 5)[:count], body])[-1]["choices"]) == expected


@pytest.mark.parametrize("dialect", ["harmony", "r1"])
def test_reasoning_calls_and_responses_join_the_matrix(checkpoint, dialect):
    tokenizer, parsers = dialects.DIALECTS[dialect]
    plain, tight = (
        InProcess(checkpoint("llama", tokenizer), max_model_len=640, **parsers, **settings)
        for settings in (matrix.PLAIN, {"num_gpu_blocks_override": 48, "max_num_batched_tokens": 61})
    )
    likely = {"logit_bias": dict.fromkeys(plain.model.parsers.markers.values(), 3)}
    bodies = [body | likely for body in matrix.PARSED_REQUESTS]
    expected = [plain.ask(body) for body in bodies]
    said = [dialects.said_in(reply, index) for reply in expected[:-1] for index in range(3)]
    assert all(map(any, zip(*said, strict=True))), "content, reasoning and calls must all have come about"
    for stream in (True, False):
        replies = tight.ask_together([*bodies, *matrix.CROWD], stream)
        assert list(map(matrix.essence, replies[: len(bodies)])) == list(map(matrix.essence, expected))
    assert tight.num_preemptions()
    model = checkpoint("llama", tokenizer)
    hopping = InProcess(model, HoppingSource(model, max_model_len=640), max_model_len=640, **parsers)
    assert list(map(matrix.essence, hopping.ask_together(bodies, True))) == list(
        map(matrix.essence, expected)
    )


def test_chat_and_completions_agree_on_the_same_tokens(api):
    common = {"seed": 3, "max_tokens": 30, "return_token_ids": True}
    chat = api.ask({"messages": user("Name a fruit."), "logprobs": True, **common})
    (text,) = api.ask({"prompt": chat["prompt_token_ids"], "logprobs": 0, **common})["choices"]
    (said,) = chat["choices"]
    assert (text["token_ids"], text["text"]) == (said["token_ids"], said["message"]["content"])
    assert repr(text["logprobs"]["token_logprobs"]) == repr(
        [e["logprob"] for e in said["logprobs"]["content"]]
    )
