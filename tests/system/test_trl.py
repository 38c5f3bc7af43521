"""TRL's own trainers against `seriatim serve`, as docs/training.md has them."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from trl import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer
from trl.trainer import async_grpo_trainer

from tests.support.client import user
from tests.support.on_ray import Server, users_environment
from tests.support.rewards import reward

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
COMMON = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "logging_steps": 1}
COMMON |= {"per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": 8}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    flags = ["--port", 0, "--dtype", "float32", "--max-model-len", 128, "--enable-lora"]
    flags += ["--weight-transfer-config", '{"backend": "nccl"}', "--logprobs-mode", "processed_logprobs"]
    env = users_environment(VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
    with Server(tmp_path_factory.mktemp("server"), tiny, *flags, env=env).ready() as started:
        yield started


def test_grpo_trains_through_a_rollout_function(server, tiny, tmp_path):
    fingerprints = []

    def roll_out(prompts, trainer):
        trainer.model.save_pretrained(tmp_path / "latest")
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(tmp_path / "latest")}}
        assert server.post(body, "/collective_rpc").status_code == 200
        request = {"max_tokens": 8, "logprobs": 0, "return_token_ids": True}
        seeds = enumerate(prompts, 1000 * trainer.state.global_step)
        replies = server.ask_together([{"prompt": prompt, "seed": seed, **request} for seed, prompt in seeds])
        fingerprints.append(replies[0]["system_fingerprint"])
        choices = [reply["choices"][0] for reply in replies]
        return {
            "prompt_ids": [each["prompt_token_ids"] for each in choices],
            "completion_ids": [each["token_ids"] for each in choices],
            "logprobs": [each["logprobs"]["token_logprobs"] for each in choices],
        }

    options = GRPOConfig(tmp_path, max_steps=30, learning_rate=3e-3, lr_scheduler_type="constant", **COMMON)
    prompts = Dataset.from_dict({"prompt": ["The tide", "Hello there"] * 20})
    trainer = GRPOTrainer(str(tiny), reward, options, prompts, rollout_func=roll_out)
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    assert len(set(fingerprints)) == 30
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.15
    body = {"method": "reload_weights", "kwargs": {}}
    assert server.post(body, "/collective_rpc").status_code == 200


class _FlashAttention:
    """TRL's trainer has only a GPU's attention kernel, so plain torch stands in for it."""

    def flash_attn_varlen_func(self, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
        outputs = []
        queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        for parts in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
            rows, columns = len(parts[0]), len(parts[1])
            mask = torch.ones(rows, columns).tril(columns - rows).bool()
            heads = [each.transpose(0, 1) for each in parts]
            mixed = torch.nn.functional.scaled_dot_product_attention(
                *heads, mask, scale=softmax_scale, enable_gqa=True
            )
            outputs.append(mixed.transpose(0, 1))
        return torch.cat(outputs)


def test_asynchronous_grpo_trains_an_adapter(server, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", _FlashAttention)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "CPU")  # It asks, for its metrics.
    options = AsyncGRPOConfig(
        str(tmp_path),
        max_steps=4,
        learning_rate=1e-2,
        max_staleness=1,
        vllm_server_base_url=server.url,
        **COMMON,
    )
    prompts = Dataset.from_dict({"prompt": [user("The tide")] * 400})
    lora = LoraConfig(r=8, target_modules="all-linear")
    trainer = AsyncGRPOTrainer(str(tiny), reward, options, prompts, peft_config=lora)
    trainer.train()
    *_, latest = server.get("/v1/models").json()["data"]
    assert latest["id"].endswith(f"-v{trainer.model_version}") and trainer.model_version >= 4
    assert any(
        each.any()
        for name, each in load_file(f"{latest['root']}/adapter_model.safetensors").items()
        if "lora_B" in name
    )
