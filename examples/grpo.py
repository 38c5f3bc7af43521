"""Teaches SmolLM2-135M by GRPO to answer a sum rightly and stop. It prints one line of JSON a step.

python examples/grpo.py [--steps N] [--tensor-parallel-size N] [--trainer seriatim|transformers] [--out DIR]
"""

import argparse
import json
import random
import re
from typing import Any

import torch
from ray import serve
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from seriatim.cluster import Handle, build_app, local_ray
from seriatim.train import Model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhat is {} + {}?<|im_end|>\n<|im_start|>assistant\n"
NUM_PROMPTS, GROUP_SIZE, MAX_TOKENS = 4, 8, 12


class TransformersModel(torch.nn.Module):
    """The usual trainer, for comparison. It is called as `Model` is."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, logprob_mask: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):  # So that it rounds its weights as the server does.
            logits = self.inner(input_ids, attention_mask=attention_mask).logits[:, :-1]
        logprobs = logits.float().log_softmax(-1).gather(2, input_ids[:, 1:, None])[..., 0]
        return torch.nn.functional.pad(logprobs, (1, 0)) * logprob_mask

    def push(self, handle: Handle) -> None:
        handle.update_weights.remote(self.inner.state_dict()).result()


def reward_of(choice: Any, total: int) -> float:
    """Half for ending on the right number, and half for stopping."""
    numbers = re.findall(r"\d+", choice.text)
    return ((numbers[-1:] == [str(total)]) + (choice.finish_reason == "stop")) / 2


def roll_out(handle: Handle, step: int) -> tuple[list[Any], Tensor]:
    """A group of answers to each of some sums, and their rewards as [prompts, group]."""
    draw = random.Random(step)
    sums = [(draw.randrange(10), draw.randrange(10)) for _ in range(NUM_PROMPTS)]
    request = {"n": GROUP_SIZE, "max_tokens": MAX_TOKENS, "temperature": 1, "seed": step}
    request |= {"prompt": [PROMPT.format(*each) for each in sums], "logprobs": 0, "return_token_ids": True}
    choices = handle.completions.remote(request).result().choices
    rewards = [reward_of(choice, sum(sums[choice.index // GROUP_SIZE])) for choice in choices]
    return choices, torch.tensor(rewards).view(NUM_PROMPTS, GROUP_SIZE)


def padded(rows: list[list[Any]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def train_step(model: torch.nn.Module, choices: list[Any], rewards: Tensor) -> float:
    """Takes the gradients, and returns the largest gap between the trainer's logprobs and the server's."""
    ids = padded([each.prompt_token_ids + each.token_ids for each in choices])
    is_token = padded([[True] * len(each.prompt_token_ids + each.token_ids) for each in choices])
    is_sampled = padded(
        [[False] * len(each.prompt_token_ids) + [True] * len(each.token_ids) for each in choices]
    )
    served = padded([[0.0] * len(each.prompt_token_ids) + each.logprobs.token_logprobs for each in choices])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

    gaps = model(ids, is_token, logprob_mask=is_sampled) - served
    loss = -(gaps.exp() * advantages.view(-1, 1))[is_sampled].mean()  # With no gap, every ratio is exactly 1.
    loss.backward()
    return float(gaps.detach().abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--trainer", choices=["seriatim", "transformers"], default="seriatim")
    parser.add_argument("--out", help="a folder for the trained checkpoint")
    arguments = parser.parse_args()
    model = Model.from_pretrained(MODEL) if arguments.trainer == "seriatim" else TransformersModel()
    optimiser = torch.optim.AdamW(model.parameters(), lr=4e-5, weight_decay=0, fused=True)
    settings = {"model": MODEL, "max_model_len": 64, "num_gpu_blocks_override": 256}
    settings |= {"tensor_parallel_size": arguments.tensor_parallel_size, "weight_transfer_config": {}}

    with local_ray():
        serve.start(proxy_location="Disabled")
        handle = Handle(serve.run(build_app(settings)))
        for step in range(arguments.steps):
            choices, rewards = roll_out(handle, step)
            optimiser.zero_grad()
            gap = train_step(model, choices, rewards)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            model.push(handle)
            print(json.dumps({"step": step, "reward": float(rewards.mean()), "gap": gap}), flush=True)
    if arguments.out and isinstance(model, Model):
        model.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
