"""The trainer against the server's logprobs, bit for bit, and against transformers' gradients."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from seriatim.train import Model
from seriatim.workers.errors import StartupError
from tests.support import adapters, checkpoints
from tests.support.bits import assert_same_bits
from tests.support.in_process import InProcess
from tests.support.ranks import in_processes

LENGTHS = (61, 2, 34)
SEQUENCES = [torch.randint(3, 360, (size,), generator=torch.manual_seed(size)) for size in LENGTHS]
IDS = pad_sequence(SEQUENCES, batch_first=True)
MASK = pad_sequence([torch.ones_like(each) for each in SEQUENCES], batch_first=True)
_QUICK = ("llama", "llama3", "gpt-oss", "qwen3-moe", "gemma4, per-layer inputs", "qwen3-next", "deepseek-v3")
FAMILIES = [
    each if each in _QUICK else pytest.param(each, marks=pytest.mark.long) for each in checkpoints.FAMILIES
]
trainer = functools.partial(
    Model.from_pretrained, max_model_len=128, threads_per_worker=2, cpu_instructions="portable"
)


def rollouts(folder, body=None, **settings):
    """Sampled sequences, and the logprobs that the server gave each token as it decoded."""
    api = InProcess(folder, max_model_len=128, **settings)
    common = {"seed": 1, "max_tokens": 30, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    replies = api.ask_together([{"prompt": each.tolist(), **common, **(body or {})} for each in SEQUENCES])
    choices = [reply["choices"][0] for reply in replies]
    tokens = [torch.tensor(each["prompt_token_ids"] + each["token_ids"]) for each in choices]
    return tokens, torch.tensor([each["logprobs"]["token_logprobs"] for each in choices])


def scored(model, tokens, **options):
    """As one packed row. The last 30 of each."""
    positions = torch.cat([torch.arange(len(each)) for each in tokens])
    logprobs = model(torch.cat(tokens)[None], position_ids=positions[None], **options)[0]
    return torch.stack([each[-30:] for each in logprobs.detach().split(list(map(len, tokens)))])


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def loss_of_transformers(oracle):
    logits = oracle(IDS, attention_mask=MASK).logits[:, :-1]
    return (logits.log_softmax(-1).gather(2, IDS[:, 1:, None])[..., 0] * MASK[:, 1:]).sum()


def relative_errors(ours, expected):
    assert ours.keys() == expected.keys()
    return {
        name: float((ours[name] - each).norm() / each.norm().clamp(min=1e-2))
        for name, each in expected.items()
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_its_logprobs_are_the_servers_for_any_batch_shape(checkpoint, family):
    tokens, expected = rollouts(checkpoint(family))
    model = trainer(checkpoint(family))
    assert_same_bits(scored(model, tokens), expected)
    masks = [torch.ones_like(each) for each in tokens]
    on_the_left = (pad_sequence(each, batch_first=True, padding_side="left") for each in (tokens, masks))
    assert_same_bits(model(*on_the_left).detach()[:, -30:], expected)
    with torch.no_grad():
        assert_same_bits(model(tokens[1])[-30:], expected[1])


@pytest.mark.parametrize(
    "settings", [{"dtype": "float16"}, {"dtype": "float32"}, {"kv_cache_dtype": "fp8"}], ids=str
)
def test_and_under_any_setting_that_changes_them(tiny, settings):
    tokens, expected = rollouts(tiny, **settings)
    assert_same_bits(scored(trainer(tiny, **settings), tokens), expected)


def test_and_at_a_temperature(tiny):
    tokens, expected = rollouts(tiny, {"temperature": 0.7}, logprobs_mode="processed_logprobs")
    assert_same_bits(scored(trainer(tiny), tokens, temperature=0.7), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_its_gradients_are_those_of_transformers(checkpoint, tmp_path, family):
    """transformers names some tensors otherwise in memory, so its gradients go through its own saving."""
    model = trainer(checkpoint(family), dtype="float32")
    ours = gradients(model, model(IDS, MASK).sum())
    oracle = AutoModelForCausalLM.from_pretrained(checkpoint(family), dtype=torch.float32)
    theirs = gradients(oracle, loss_of_transformers(oracle))
    for name, each in oracle.named_parameters():
        each.data = theirs.get(name, torch.zeros_like(each))
    for each in oracle.buffers():
        each.zero_()
    oracle.save_pretrained(tmp_path)
    expected = {name: each for name, each in load_file(tmp_path / "model.safetensors").items() if each.any()}
    trained = {name: each for name, each in ours.items() if each.any() and "layer_scalar" not in name}
    assert max(relative_errors(trained, expected).values()) < 1e-4


def test_in_bfloat16_they_are_close_to_float32s(tiny):
    model = trainer(tiny)
    oracle = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    found = relative_errors(
        gradients(model, model(IDS, MASK).sum()), gradients(oracle, loss_of_transformers(oracle))
    )
    assert max(found.values()) < 0.03


@pytest.mark.parametrize("family", ["qwen3-moe", "gemma4, per-layer inputs"])
def test_gradient_checkpointing_changes_no_bit(checkpoint, family):
    model = trainer(checkpoint(family))
    plain = {name: each.clone() for name, each in gradients(model, model(IDS, MASK).sum()).items()}
    model.gradient_checkpointing_enable()
    for name, each in gradients(model, model(IDS, MASK).sum()).items():
        assert_same_bits(each, plain[name])


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_what_it_has_learnt_is_saved_for_transformers_and_for_the_server(checkpoint, tmp_path, family):
    model = trainer(checkpoint(family))
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    losses = []
    for _ in range(3):
        optimiser.zero_grad()
        (loss := -model(IDS, MASK).sum()).backward()
        optimiser.step()
        losses.append(float(loss.detach()))
    assert losses == sorted(losses, reverse=True) and losses[2] < 0.8 * losses[0]
    model.save_pretrained(tmp_path)
    tokens, expected = rollouts(tmp_path)
    assert_same_bits(scored(model, tokens), expected)
    with torch.no_grad():
        theirs = loss_of_transformers(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
        assert float(model(IDS, MASK).sum()) == pytest.approx(float(theirs), rel=0.01)


def test_data_parallel_ranks_average_their_gradients(tiny):
    def rank(group):
        torch.distributed.init_process_group("gloo", store=group.store, rank=group.rank, world_size=2)
        model = trainer(tiny, dtype="float32")
        wrapped = DistributedDataParallel(model)
        return [gradients(model, wrapped(SEQUENCES[2 * group.rank]).sum()) for _ in range(2)][1]

    model = trainer(tiny, dtype="float32")
    expected = gradients(model, model(IDS[::2], MASK[::2]).sum() / 2)
    for found in in_processes(2, rank):
        assert max(relative_errors(found, expected).values()) < 1e-5


@pytest.mark.parametrize("family", ["llama", "qwen2, GPTQ"])
def test_a_new_adapter_trains_with_no_gap_and_peft_loads_it(checkpoint, tmp_path, family):
    model = trainer(checkpoint(family)).add_adapter(rank=5, alpha=20)
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-2)
    before = float(model(IDS, MASK).sum().detach())
    for _ in range(2):
        optimiser.zero_grad()
        (-model(IDS, MASK).sum()).backward()
        optimiser.step()
    model.save_pretrained(tmp_path)
    tokens, expected = rollouts(
        checkpoint(family), {"model": "a"}, enable_lora=True, lora_modules=[f"a={tmp_path}"]
    )
    assert_same_bits(scored(model, tokens), expected)
    with torch.no_grad():
        after = float(model(IDS, MASK).sum())
        assert after == pytest.approx(
            float(loss_of_transformers(adapters.oracle(checkpoint(family), tmp_path))), rel=0.01
        )
    assert after > before + 20


def test_an_adapters_gradients_are_those_of_peft(checkpoint, tmp_path):
    base = checkpoint("qwen3-moe")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapters.build(tmp_path, base, target_modules=["q_proj", "o_proj"], target_parameters=stacks)
    model = trainer(base, dtype="float32").load_adapter(tmp_path)
    oracle = adapters.oracle(base, tmp_path)
    for name, each in oracle.named_parameters():
        each.requires_grad_("lora" in name)
    expected = {
        name.replace(".default", ""): each
        for name, each in gradients(oracle, loss_of_transformers(oracle)).items()
    }
    assert max(relative_errors(gradients(model, model(IDS, MASK).sum()), expected).values()) < 1e-4


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ({"input_ids": torch.tensor([[1, 371]])}, "ids from 0 to 370"),
        ({"input_ids": torch.ones(1, 129).long()}, "129 tokens, and max_model_len is 128"),
        ({"input_ids": IDS, "attention_mask": MASK[0]}, "its shape"),
        ({"input_ids": IDS[:1, :3], "position_ids": torch.tensor([[0, 1, 3]])}, "count up from 0"),
        ({"input_ids": IDS, "temperature": 0}, "temperature must be above 0"),
    ],
    ids=range(5),
)
def test_a_bad_batch_is_refused(tiny, batch, named):
    with pytest.raises(ValueError, match=named):
        trainer(tiny)(**batch)


def test_a_bad_adapter_or_folder_is_refused(tiny):
    with pytest.raises(StartupError, match="q_prjo"):
        trainer(tiny).add_adapter(target_modules=["q_prjo"])
    with pytest.raises(ValueError, match="another folder"):
        trainer(tiny).save_pretrained(tiny)
