"""`seriatim serve` through the Triton kernels, which the interpreter runs on simulated GPUs."""

import pytest

from tests.support import simulated_gpu
from tests.support.client import user
from tests.support.in_process import InProcess
from tests.support.on_ray import Server, users_environment
from tests.system.matrix import essence

_COMMON = {"seed": 3, "max_tokens": 3, "return_token_ids": True}
REQUESTS = [
    {**_COMMON, "prompt": list(range(5, 16)), "temperature": 0, "logprobs": 2},
    {**_COMMON, "prompt": [9], "top_k": 20, "top_p": 0.9, "presence_penalty": 0.5, "logprobs": 1, "n": 2},
    {**_COMMON, "messages": user("Hi"), "guided_choice": ["yes", "no"], "template_date": "2030-01-02"},
]
SMALL = (
    "--served-model-name tiny --max-model-len 40 --num-gpu-blocks-override 24 --step-timeout-s 900 --port 0"
)
PLAIN = "--enforce-eager --max-num-seqs 1 --max-num-batched-tokens 4 --no-enable-prefix-caching"
CROWDED = "--max-num-seqs 3 --max-num-batched-tokens 8"


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("qwen3", {"": "CUDA graph(s)", "-tp 2": "gathering through peer memory"}),
        ("gpt-oss, MXFP4", {"": "CUDA graph(s)"}),
    ],
)
def test_replies_are_the_same_in_every_layout_and_are_the_cpus_to_rounding(
    checkpoint, tmp_path, family, layouts
):
    model = checkpoint(family)
    env = users_environment(**simulated_gpu.environment(tmp_path), SERIATIM_CACHE_DIR=str(tmp_path / "cache"))

    def serve(flags):
        return Server(tmp_path, model, *f"{SMALL} {flags}".split(), env=env).ready(900)

    with serve(PLAIN) as server:
        plain = [server.ask(body) for body in REQUESTS]
    for flags, said in layouts.items():
        with serve(f"{CROWDED} {flags}") as server:
            assert said in server.output
            assert list(map(essence, server.ask_together(REQUESTS, stream=True))) == list(map(essence, plain))

    (ours,) = plain[0]["choices"]
    (cpus,) = InProcess(model, max_model_len=40).ask(REQUESTS[0])["choices"]
    assert ours["token_ids"] == cpus["token_ids"]
    assert ours["logprobs"]["token_logprobs"] == pytest.approx(cpus["logprobs"]["token_logprobs"], abs=0.1)
    assert plain[2]["choices"][0]["message"]["content"] in ("yes", "no")
