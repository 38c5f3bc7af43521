"""`lora_request`, against adapters that are served by name."""

import json

import peft
import pytest
import torch
import transformers

from seriatim import LLM, LoRARequest, SamplingParams
from seriatim.cluster.cli.main import main
from seriatim.workers.errors import StartupError

PARAMS = SamplingParams(seed=1, max_tokens=8, logprobs=1)


def save_adapter(model, folder, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(
        folder
    )
    return str(folder)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return [save_adapter(tiny, tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


def said(llm, *adapters):
    outputs = llm.generate(["The tide"] * len(adapters), PARAMS, lora_request=adapters, use_tqdm=False)
    assert [output.lora_request for output in outputs] == list(adapters)
    return [(repr(output.outputs[0].logprobs), output.system_fingerprint) for output in outputs]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_each_prompt_gets_its_own_adapter_however_few_are_held(tiny, small, llm, folders, ranks, request):
    with LLM(
        tiny, **small, enable_lora=True, lora_modules=[f"{i}={each}" for i, each in enumerate(folders)]
    ) as named:
        expected = said(named, LoRARequest("0", 1), LoRARequest("1", 2), None)
    assert len({logprobs for logprobs, _ in expected}) == 3
    assert expected[2][0] == said(llm, None)[0][0]
    if ranks > 1:
        request.getfixturevalue("cluster")
    first, second = (LoRARequest("same name", 1, folder) for folder in folders)
    few = {"max_loras": 1, "max_cpu_loras": 1, "tensor_parallel_size": ranks}
    with LLM(tiny, **small, enable_lora=True, **few) as loading:
        assert [said(loading, each)[0] for each in (first, second, first)] == [*expected[:2], expected[0]]
        assert said(loading, first, second, None) == expected
        with pytest.raises(ValueError, match=r"lora_request: .*missing"):
            said(loading, LoRARequest("missing", 3, str(tiny)))


def test_a_folder_is_read_again_only_in_place(tiny, small, tmp_path):
    adapter = LoRARequest("trained", 1, save_adapter(tiny, tmp_path, 0))
    with LLM(tiny, **small, enable_lora=True) as llm:
        before = said(llm, adapter)
        save_adapter(tiny, tmp_path, 1)
        assert said(llm, adapter) == before != said(llm, LoRARequest("trained", 1, str(tmp_path), None, True))


def test_adapters_need_enable_lora_and_have_to_fit(llm, tiny, small, folders):
    with pytest.raises(ValueError, match="enable_lora=True"):
        said(llm, LoRARequest("a", 1, folders[0]))
    with pytest.raises(StartupError, match="rank"):
        LLM(tiny, **small, enable_lora=True, lora_modules=[f"a={folders[0]}"], max_lora_rank=2)


def test_a_batchs_line_names_its_adapter(tiny, small, folders, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"model": "a", "prompt": "The tide", "seed": 1, "max_tokens": 8, "return_token_ids": True}
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    flags = [*(f"--{name}={value}" for name, value in small.items()), "--enable-lora"]
    files = ["-i", str(source), "-o", str(target)]
    assert main(["run-batch", str(tiny), *files, *flags, "--lora-modules", f"a={folders[0]}"]) == 0
    reply = json.loads(target.read_text())["response"]["body"]
    with LLM(tiny, **small, enable_lora=True) as llm:
        (output,) = llm.generate("The tide", PARAMS, lora_request=LoRARequest("b", 1, folders[0]))
    assert (reply["model"], reply["system_fingerprint"]) == ("a", output.system_fingerprint)
    assert reply["choices"][0]["token_ids"] == output.outputs[0].token_ids
