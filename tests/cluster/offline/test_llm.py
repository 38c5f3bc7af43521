"""`LLM` against the server's routes, bit for bit."""

import asyncio
import dataclasses
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from seriatim import LLM, SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt
from seriatim.cluster.cli.llm import settings_from
from seriatim.cluster.engine.scheduler.scheduler import Scheduler
from seriatim.cluster.offline.local_executor import LocalExecutor
from seriatim.workers.runner.model_runner import ModelRunner
from tests.support import simulated_gpu
from tests.support.client import user
from tests.support.dialects import DIALECTS, tools
from tests.support.grammars import closed
from tests.support.in_process import InProcess
from tests.support.on_ray import is_gone, users_environment
from tests.support.pictures import picture, saved, showing

STORY = "The tide comes in and the tide goes out, twice in each day. " * 3
CASES = [
    {"temperature": 0, "max_tokens": 30},
    {"n": 3, "stop": ["e"], "max_tokens": 40},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.4},
    {"logit_bias": {2: 4, 70: 4}, "stop_token_ids": [70], "min_tokens": 9, "max_tokens": 60},
    {"allowed_token_ids": list(range(66, 76)), "bad_words": ["b", "cd"], "truncate_prompt_tokens": 20},
]
SCORED = {"seed": 7, "logprobs": 2, "prompt_logprobs": 1, "max_tokens": 16}
EVERY_CASE = [SamplingParams(**SCORED | case) for case in CASES]
QUIET = {"use_tqdm": False}


def essence(outputs):
    """Floats compare as text, which keeps every bit."""
    return [repr(dataclasses.replace(each, request_id="", num_cached_tokens=0)) for each in outputs]


def own_logprobs(choice):
    return [
        position[token].logprob for position, token in zip(choice.logprobs, choice.token_ids, strict=True)
    ]


def assert_same_as_chat(output, api, body):
    reply = api.ask({**body, "seed": output.seed, "return_token_ids": True, "logprobs": True})
    (choice,), (expected,) = output.outputs, reply["choices"]
    assert (output.prompt_token_ids, choice.token_ids) == (reply["prompt_token_ids"], expected["token_ids"])
    assert repr(own_logprobs(choice)) == repr([each["logprob"] for each in expected["logprobs"]["content"]])
    assert output.system_fingerprint == reply["system_fingerprint"]
    return expected["message"]


def test_generate_gives_the_servers_completions(llm, api):
    outputs = llm.generate([STORY] * len(CASES), EVERY_CASE, **QUIET)
    for output, case in zip(outputs, CASES, strict=True):
        reply = api.ask({"prompt": STORY, "return_token_ids": True, **SCORED, **case})
        assert (output.prompt, output.system_fingerprint) == (STORY, reply["system_fingerprint"])
        for choice, expected in zip(output.outputs, reply["choices"], strict=True):
            for name in ("index", "text", "token_ids", "finish_reason", "stop_reason"):
                assert getattr(choice, name) == expected[name]
            assert repr(own_logprobs(choice)) == repr(expected["logprobs"]["token_logprobs"])
            assert choice.cumulative_logprob == pytest.approx(sum(own_logprobs(choice)))
            assert all({1, 2} <= {each.rank for each in position.values()} for position in choice.logprobs)
        assert output.prompt_token_ids == expected["prompt_token_ids"]
        assert output.prompt_logprobs[0] is None
        for own, theirs in zip(output.prompt_logprobs[1:], expected["prompt_logprobs"][1:], strict=True):
            assert [(str(token), each.logprob, each.rank) for token, each in own.items()] == [
                (token, each["logprob"], each["rank"]) for token, each in theirs.items()
            ]


def test_tokens_that_are_asked_for_by_id_have_their_own_ranks(tiny, small):
    asked = [SamplingParams(seed=1, logprobs=-1), SamplingParams(seed=1, logprob_token_ids=[9, 70])]
    with LLM(tiny, **small, max_logprobs=-1) as llm:
        whole, picked = (each.outputs[0] for each in llm.generate(["The"] * 2, asked, **QUIET))
    for token, every, some in zip(whole.token_ids, whole.logprobs, picked.logprobs, strict=True):
        assert some == {each: every[each] for each in (token, 9, 70)}


def test_chat_gives_the_servers_chat(llm, api):
    conversations = [user("Name a fruit."), [{"role": "system", "content": "Be <|im_end|>."}, *user("Go.")]]
    outputs = llm.chat(conversations, SamplingParams(logprobs=0), **QUIET)
    for output, messages in zip(outputs, conversations, strict=True):
        message = assert_same_as_chat(output, api, {"messages": messages, "max_tokens": 16})
        assert output.outputs[0].text == message["content"]
    rendered = llm.get_tokenizer().apply_chat_template(
        conversations[0], tokenize=False, add_generation_prompt=True
    )
    assert outputs[0].prompt == rendered
    (shown,) = llm.chat(user("Go."), tools=tools(), **QUIET)  # Though this model has no way to call them.
    assert "set_dial" in shown.prompt


def test_a_prompt_may_be_spelt_in_any_of_vllms_ways(llm):
    params = SamplingParams(seed=1)
    (plain,) = llm.generate("The tide", params, **QUIET)
    ids = plain.prompt_token_ids
    spellings = [TextPrompt(prompt="The tide"), TokensPrompt(prompt_token_ids=ids), ids, list(np.array(ids))]
    spellings += [{"prompt_token_ids": torch.tensor(ids)}, np.array(ids), iter(["The tide"]), ("The tide",)]
    assert [llm.generate(each, params, **QUIET)[0].outputs for each in spellings] == [plain.outputs] * 8
    assert llm.generate([], **QUIET) == llm.chat([], **QUIET) == []


def test_the_limit_yields_to_the_context_and_the_cache_can_be_reset(llm):
    def run():
        return llm.generate([5] * 500, SamplingParams(max_tokens=9999, ignore_eos=True), **QUIET)[0]

    assert (len(run().outputs[0].token_ids), run().num_cached_tokens) == (12, 496)
    assert llm.reset_prefix_cache()
    assert run().num_cached_tokens == 0


def test_requests_with_no_seed_differ_from_each_other_and_not_between_runs(tiny, small):
    def run(**arguments):
        with LLM(tiny, **small, **arguments) as llm:
            outputs = llm.generate(["The"] * 2, **QUIET) + llm.generate("The", **QUIET)
        return [tuple(output.outputs[0].token_ids) for output in outputs]

    first = run()
    assert first == run(block_size=5)
    assert len({*first, *run(seed=1)}) == 6


def test_it_works_inside_an_event_loop_and_from_several_threads(llm):
    def run():
        return essence(llm.generate([STORY] * len(CASES), EVERY_CASE, **QUIET))

    async def as_in_a_notebook():
        return run()

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(run) for _ in range(2)]
        assert asyncio.run(as_in_a_notebook()) == others[0].result() == others[1].result()


def test_the_progress_bar_counts_prompts(llm, capsys):
    llm.generate(["a", "b", "c"])
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        ("x" * 600, "maximum context length"),
        ({"prompt_token_ids": [9999]}, "outside the vocabulary"),
        ({"prompt_embeds": 1}, "prompt_embeds: is not supported"),
        ({"prompt": "a", "multi_modal_data": {"image": picture()}}, "takes only text"),
        (None, "prompt: "),
    ],
)
def test_a_bad_prompt_is_named_before_any_work_is_done(llm, monkeypatch, bad, said):
    monkeypatch.setattr(LocalExecutor, "execute", lambda *_: pytest.fail("a plan was run"))
    with pytest.raises(ValueError, match=rf"prompts\[9\]: .*{said}"):
        llm.generate(["a"] * 9 + [bad], **QUIET)


def test_an_interrupted_call_frees_its_requests(llm, monkeypatch):
    class Interrupting:
        def __init__(self, **options):
            self.close = self.set_postfix_str = lambda *_, **__: None

        def update(self):
            raise KeyboardInterrupt

    expected = essence(llm.generate(STORY, EVERY_CASE[0], **QUIET))
    long = SamplingParams(n=1000, max_tokens=500, ignore_eos=True)
    abort, left = Scheduler.abort, []
    monkeypatch.setattr(
        Scheduler, "abort", lambda self, name: (left.append(self.num_waiting), abort(self, name))
    )
    with pytest.raises(KeyboardInterrupt):
        llm.generate(
            ["a", "b"], [SamplingParams(max_tokens=200, ignore_eos=True), long], use_tqdm=Interrupting
        )
    assert essence(llm.generate(STORY, EVERY_CASE[0], priority=1, **QUIET)) == expected
    assert max(left[1:]) > 0, "the long request ran to its end"


def test_a_failed_model_raises_and_a_deleted_one_leaves_no_thread(tiny, small, monkeypatch):
    def count():
        return sum(thread.name == "seriatim" for thread in threading.enumerate())

    before = count()
    llm = LLM(tiny, **small)
    monkeypatch.setattr(ModelRunner, "execute", lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"prompts\[0\]: .*ZeroDivisionError"):
            llm.generate("a", **QUIET)
    assert count() == before + 1
    del llm
    assert count() == before


def test_bad_sampling_params_are_refused_where_they_are_made(llm):
    with pytest.raises(ValueError, match="top_p: "):
        SamplingParams(top_p=2)
    with pytest.raises(ValueError, match="whitespace_pattern: is not supported"):
        SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True, whitespace_pattern=" "))
    with pytest.raises(ValueError, match=r"2 item.*3 prompt"):
        llm.generate(["a"] * 3, [SamplingParams()] * 2)


def test_vllms_arguments_are_settings_or_idle_or_refused(tiny):
    idle = {
        "trust_remote_code": True,
        "swap_space": 4,
        "decode_context_parallel_size": 1,
        "tokenizer_mode": "auto",
    }
    idle |= {"skip_tokenizer_init": False, "convert": "auto", "gpu_memory_utilization": None}
    settings = settings_from({"model": tiny, "dtype": torch.float16, "max_model_len": 99, **idle})
    assert (settings.model, settings.dtype, settings.max_model_len) == (str(tiny), "float16", 99)
    for arguments, kind, said in [
        ({"max_modle_len": 1}, TypeError, "did you mean max_model_len"),
        ({"decode_context_parallel_size": 2}, ValueError, "Use tensor_parallel_size"),
        ({"skip_tokenizer_init": True}, ValueError, "not supported: skip_tokenizer_init"),
        ({"max_num_seqs": 0}, ValueError, "max_num_seqs 0: "),
    ]:
        with pytest.raises(kind, match=said):
            LLM(tiny, **arguments)


def test_images_in_every_form_give_the_servers_tokens(checkpoint, seeing, small, tmp_path):
    image = picture(0)
    (path := tmp_path / "a b.png").write_bytes(saved(image))
    params = SamplingParams(seed=3, logprobs=0)
    parts = [{"type": "image_pil", "image_pil": image}, {"type": "image", "image": np.array(image)}]
    parts.append({"type": "image_url", "image_url": {"url": path.as_uri()}})
    with LLM(checkpoint("qwen2.5-vl"), **small, allowed_local_media_path=tmp_path) as llm:
        outputs = llm.chat(
            [user([part, {"type": "text", "text": "Look."}]) for part in parts], params, **QUIET
        )
        for output in outputs:
            assert_same_as_chat(output, seeing(), {"messages": showing(image, "Look."), "max_tokens": 16})
        marker = "<|image_pad|>"
        before, *_, after = outputs[0].prompt.split(marker)
        prompt = {"prompt": before + marker + after, "multi_modal_data": {"image": image}}
        assert llm.generate(prompt, params, **QUIET)[0].outputs == outputs[0].outputs
        with pytest.raises(ValueError, match=r"0 time.*1 image"):
            llm.generate(prompt | {"prompt": "Look."})
        with pytest.raises(ValueError, match="outside allowed_local_media_path"):
            llm.chat(user([{"image_url": (tmp_path / ".." / "other.png").as_uri()}]))


def test_structured_output_is_the_answer_alone_and_other_text_is_not_parsed(checkpoint, small):
    tokenizer, parsers = DIALECTS["qwen3"]
    model = checkpoint("llama", tokenizer)
    api = InProcess(model, max_model_len=512, **parsers)
    think, end = api.encode("<think></think>")
    schema = closed(a={"enum": [1, 22]})
    fields = {"logit_bias": {think: 100, end: 4}, "repetition_penalty": 50, "max_tokens": 200}
    held = SamplingParams(**fields, logprobs=0, structured_outputs=StructuredOutputsParams(json=schema))
    with LLM(model, **small, **parsers) as llm:
        answer, free = llm.chat([user("Go.")] * 2, [held, SamplingParams(**fields, logprobs=0)], **QUIET)
        choice = StructuredOutputsParams(choice=["maple", "山"])
        (picked,) = llm.generate("A tree:", SamplingParams(structured_outputs=choice), **QUIET)
    message = assert_same_as_chat(answer, api, {"messages": user("Go."), **fields, "guided_json": schema})
    assert answer.outputs[0].token_ids[0] == think
    assert (answer.outputs[0].text, answer.outputs[0].reasoning) == (
        message["content"],
        message.get("reasoning"),
    )
    assert json.loads(answer.outputs[0].text)["a"] in (1, 22)
    assert_same_as_chat(free, api, {"messages": user("Go."), **fields})
    assert free.outputs[0].text.startswith("<think>")
    assert picked.outputs[0].text in choice.choice


@pytest.mark.long
def test_on_a_simulated_gpu(llm, tiny, small, caplog):
    expected = [each.outputs for each in llm.generate([STORY] * len(CASES), EVERY_CASE, **QUIET)]
    settings = small | {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.006, "max_num_seqs": 12}
    with simulated_gpu.installed(cpu_kernels=True), LLM(tiny, **settings) as on_gpu:
        outputs = on_gpu.generate([STORY] * len(CASES), EVERY_CASE, **QUIET)
    assert repr([each.outputs for each in outputs]) == repr(expected)
    assert "with Simulated GPU" in caplog.text


def test_the_package_loads_nothing_until_a_name_is_used():
    code = """
import sys, seriatim.lora.request
assert not {"pydantic", "torch", "seriatim.cluster"} & sys.modules.keys()
from seriatim.lora.request import LoRARequest
from seriatim.sampling_params import StructuredOutputsParams
from seriatim.inputs import TokensPrompt
from seriatim.outputs import RequestOutput
assert LoRARequest is seriatim.LoRARequest and not {"torch", "ray"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


SCRIPT = """
import sys, psutil
from seriatim import LLM, SamplingParams
llm = LLM(sys.argv[1], tensor_parallel_size=int(sys.argv[2]), **{small!r})
print(repr(llm.generate([{story!r}] * 2, SamplingParams(logprobs=1, n=2, stop="e"))[1].outputs))
try:
    llm.generate("x" * 600)
except ValueError as error:
    print(error)
print(*(each.pid for each in psutil.Process().children(recursive=True)))
"""


@pytest.mark.long
def test_a_script_starts_ray_only_for_several_ranks_and_leaves_nothing(tiny, small):
    def run(ranks):
        command = [sys.executable, "-c", SCRIPT.format(small=small, story=STORY), tiny, str(ranks)]
        done = subprocess.run(command, capture_output=True, text=True, env=users_environment())
        assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
        *printed, children = (line for line in done.stdout.splitlines() if not line.startswith("("))
        return printed, list(map(int, children.split()))

    (alone, none), (on_ray, children) = run(1), run(2)
    assert (alone, none) == (on_ray, [])
    assert children
    assert all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in children)
